# Many tiny networks of one shape at once, one in each vector lane.

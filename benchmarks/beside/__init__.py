"""Times this bpnet beside another installed version, to show that nothing has become slower."""

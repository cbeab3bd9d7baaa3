# The gates of SiLU and GELU. Each of these activations is z G(z), for a symmetric distribution
# function G. With a = |z| that is max(z, 0) - a G(-a), so only the lower tail of G is needed,
# and nothing cancels or overflows.

from bpcore.simd.elementary cimport (
    Fraction, fraction_value, pade_fraction, pade_fraction_of_sum, rounded_to, times_power_of_two,
)
from bpcore.simd.vector cimport (
    REAL_BYTES, absolute, at_least, at_most, by_real, madd, splat, vec, where_less,
)


# G(-a) = value 2^n. The power is applied last, since it underflows before a G(-a) does.
cdef struct Tail:
    vec a  # no larger than where the tail is zero, which keeps its powers finite
    vec value, n
    vec density  # G'(-a) / 2^n


cdef inline vec gated(vec z, Tail tail) noexcept nogil:
    """z G(z)."""
    return at_least(z, splat(0)) - times_power_of_two(tail.a * tail.value, tail.n)


cdef inline vec gated_slope(vec z, Tail tail) noexcept nogil:
    """G(z) + z G'(z). The slopes at z and -z sum to 1."""
    cdef vec left = times_power_of_two(madd(-tail.a, tail.density, tail.value), tail.n)
    return where_less(z, splat(0), left, splat(1) - left)


cdef inline Tail sigmoid_tail(vec a, Fraction f, vec steepness) noexcept nogil:
    """For G(-a) = 1 / (1 + exp(t)), given the fraction of exp(-t), and dt/da."""
    cdef vec above = f.even + f.odd, power = times_power_of_two(splat(1), f.n)
    cdef vec value = above / madd(power, above, f.even - f.odd)
    return Tail(a, value, f.n, steepness * value * madd(-power, value, splat(1)))


cdef inline Tail logistic_tail(vec z) noexcept nogil:
    cdef vec a = at_most(absolute(z), splat(by_real(110, 752)))
    return sigmoid_tail(a, pade_fraction(-a), splat(1))


cdef inline Tail cubic_tail(vec z) noexcept nogil:
    """For t = a (c + d a²), where c = 2 sqrt(2 / π) and d = 0.044715 c.

    Each factor is split into a short part, whose products are exact, and a small rest.
    """
    cdef double c_high = 51 / 32.0, c_low = 0.0020191216057307117
    cdef double d_high = by_real(73 / 1024.0, 74821 / 1048576.0)
    cdef double d_low = by_real(6.575377260024877e-5, -4.975523178247366e-8)
    cdef vec a = at_most(absolute(z), splat(by_real(11, 21.75)))
    cdef vec high = rounded_to(a, by_real(2.0 ** -5, 2.0 ** -12)), low = a - high
    cdef vec exact = madd(high * high, splat(d_high), splat(c_high))
    cdef vec factor = rounded_to(exact, 2.0 ** -10)
    cdef vec rest = madd(high * high, splat(d_low), splat(c_low)) + (exact - factor)
    rest = madd(low * (a + high), splat(d_high + d_low), rest)
    return sigmoid_tail(
        a,
        pade_fraction_of_sum(-high * factor, -madd(a, rest, low * factor)),
        madd(a * a, splat(3 * (d_high + d_low)), splat(c_high + c_low)),
    )


cdef inline Tail normal_tail(vec z) noexcept nogil:
    """Φ(-a) = φ(a) / (a + p / q), where p / q is a minimax fit. It is small beside a large a,
    which hides its rounding."""
    cdef vec a = at_most(absolute(z), splat(by_real(14.75, 38.75))), p, q
    if REAL_BYTES == 4:
        p = horner(a, splat(2.500459e-3), 2.989228e-2, 0.16633361, 0.50334526, 0.79788456)
        q = horner(a, splat(2.5002214e-3), 2.9904356e-2, 0.17106785, 0.5665716, 1.0862793)
        q = madd(q, a, splat(1))
    else:
        p = madd(a, splat(5.73956179840441e-7), splat(1.7218651682962527e-5))
        p = horner(
            a, p, 2.538969462347405e-4, 2.3867972057329116e-3, 0.015678421121342274,
            0.07454004396055794,
        )
        p = horner(
            a, p, 0.25718834496184173, 0.6256445622749901, 0.9880187357500813, 0.7978845608028654
        )
        q = madd(a, splat(5.739561798865349e-7), splat(1.7218651674187903e-5))
        q = horner(
            a, q, 2.550448593481413e-4, 2.4212344700459505e-3, 0.016182772654623583,
            0.07921029101749573,
        )
        q = horner(
            a, q, 0.28704660642696306, 0.7611163550573691, 1.4188829667994178, 1.6937274259607986
        )
        q = madd(q, a, splat(1))
    # -ln φ(a) = a² / 2 + ln sqrt(2π), as an exact part and a small rest.
    cdef vec high = rounded_to(a, by_real(2.0 ** -7, 2.0 ** -19))
    cdef Fraction f = pade_fraction_of_sum(
        madd(high * splat(-0.5), high, splat(-235 / 256.0)),
        madd((a - high) * splat(-0.5), a + high, splat(-9.697832046727417e-4)),
    )
    cdef vec density = fraction_value(f)
    return Tail(a, density / (a + p / q), f.n, density)


cdef inline vec horner(vec x, vec total, double a, double b, double c, double d) noexcept nogil:
    """Four more steps of Horner's rule."""
    return madd(madd(madd(madd(total, x, splat(a)), x, splat(b)), x, splat(c)), x, splat(d))

"""SciPy, with the functions that make plain arrays rewritten for traced ones.

    from gradwire.scipy.special import logsumexp

Given no traced array, each function is SciPy's own, and SciPy is imported only then.
"""

from gradwire.scipy._mirror import fallback

__getattr__ = fallback("")

"""`scipy.spatial`."""

from gradwire.scipy._mirror import fallback
from gradwire.scipy.spatial import distance

__all__ = ["distance"]
__getattr__ = fallback("spatial")

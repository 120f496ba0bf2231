"""Hot ops. Each is one public function, the plain-JAX form that defines it, and its fast forms.

Axes: b batch, t time, d width, h heads, k key size, v value size.
"""

from pallas_kernels.attention import attend
from pallas_kernels.attention.whole import attend_whole
from pallas_kernels.home import Home
from pallas_kernels.maximum import row_max
from pallas_kernels.peaks import Peaks, head_peaks, peaks
from pallas_kernels.product import matmul, matmul_by_head, matmuls
from pallas_kernels.recurrence import Backend, Terms, wkv
from pallas_kernels.softmax_average import Average, empty_average, wkv4
from pallas_kernels.streams import ablated, remix

__all__ = [
    "Average",
    "Backend",
    "Home",
    "Peaks",
    "Terms",
    "ablated",
    "attend",
    "attend_whole",
    "empty_average",
    "head_peaks",
    "matmul",
    "matmul_by_head",
    "matmuls",
    "peaks",
    "remix",
    "row_max",
    "wkv",
    "wkv4",
]

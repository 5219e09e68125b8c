from hf_qat.grids.activations import DYNAMIC, STATIC  # noqa: F401
from hf_qat.grids.grid import PER_CHANNEL  # noqa: F401
from hf_qat.grids.integer import BIT_WIDTHS  # noqa: F401
from hf_qat.grids.scheme import Scheme  # noqa: F401

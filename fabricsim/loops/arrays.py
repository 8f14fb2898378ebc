"""The arrays that loops take. Each is C-contiguous, and its annotation gives the compiler its axes."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

Ints1 = Annotated[NDArray[np.int64], 1]
Ints2 = Annotated[NDArray[np.int64], 2]
Ints3 = Annotated[NDArray[np.int64], 3]
Ints4 = Annotated[NDArray[np.int64], 4]
Floats1 = Annotated[NDArray[np.float64], 1]
Floats2 = Annotated[NDArray[np.float64], 2]
Floats3 = Annotated[NDArray[np.float64], 3]
Floats4 = Annotated[NDArray[np.float64], 4]
Singles1 = Annotated[NDArray[np.float32], 1]
Singles2 = Annotated[NDArray[np.float32], 2]
Singles4 = Annotated[NDArray[np.float32], 4]

"""Type aliases shared by the package, including those of public arguments."""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
lazy import matplotlib.axes
lazy import matplotlib.figure
lazy from narwhals.typing import IntoDataFrame
lazy from scipy.sparse import sparray, spmatrix

type Array = NDArray[Any]
type Seed = int | np.random.SeedSequence | np.random.BitGenerator | np.random.Generator | None

# An alias is evaluated only on request, so `inspect.signature` works without the `plot` extra.
type Figure = matplotlib.figure.Figure
# The axes to draw on, one for each panel.
type AxesLike = matplotlib.axes.Axes | Sequence[matplotlib.axes.Axes] | Array

# One value for each row: a list, an array, or a Series of pandas, polars or pyarrow.
type ColumnLike = ArrayLike
# Named columns: a data frame of pandas, polars, pyarrow or xarray, a dict or a record array.
type TableLike = pd.DataFrame | IntoDataFrame | Mapping[Any, ArrayLike] | Array
# A design matrix, dense or sparse, or a table of its columns.
type MatrixLike = ArrayLike | TableLike | sparray | spmatrix
# One column of labels or several, by value or, with a formula, by name.
type FactorsLike = str | ColumnLike | Sequence[str | ColumnLike] | TableLike
# One quantile level or several.
type TausLike = float | Sequence[float] | Array
# The name of one term or column, or a list of names.
type TermsLike = Hashable | Sequence[Hashable]
# Display labels, by the name of a term, a column or a variable.
type LabelsLike = Mapping[Any, str]
# Linear equations or inequalities in the coefficients: text, a matrix, or ``(matrix, bounds)``.
type EquationsLike = str | ArrayLike | tuple[Any, ...] | Sequence[str | tuple[Any, ...]]
type FilePath = str | os.PathLike[str]
type MissingPolicy = Literal["drop", "raise"]
type CollinearPolicy = Literal["drop", "raise", "keep"]

"""What a paged attention kernel is compiled for, apart from its tiles."""

_MOST_COLUMNS = 256  # of an output in registers


class Heads:
    """Queries of `dtype`, in heads of at most `width` columns and less than 64 fewer.

    The cache has that dtype too, unless `fp8_alignment` gives the bytes to which its e4m3 rows are aligned.
    Wide values are cut into `parts` of `columns`, for each of which the scores are computed again.
    If `invariant`, a row's bits depend on no other row: see `attention.softmax.RowSoftmax`.
    With `query_masks`, each query may have a span and a tree of its own.
    """

    def __init__(
        self,
        dtype: str,
        width: int,
        value_width: int = 0,
        softcap: bool = False,
        fp8_alignment: int = 0,
        native_fp8: bool = True,
        invariant: bool = False,
        query_masks: bool = False,
    ) -> None:
        self.dtype, self.width, self.value_width, self.softcap = dtype, width, value_width or width, softcap
        self.fp8_alignment, self.native_fp8, self.fp8 = fp8_alignment, native_fp8, fp8_alignment > 0
        self.columns = min(self.value_width, _MOST_COLUMNS)
        self.parts = self.value_width // self.columns
        self.product_dtype = "fp16" if self.fp8 else dtype
        self.invariant, self.query_masks = invariant, query_masks
        self.has_second_pass = self.fp8 and not invariant  # for new keys, which stay in 16 bits
        self.key_bytes = (1 if self.fp8 else 2) * (width + self.value_width)  # with its value

    def of_new_keys(self) -> "Heads":
        """The same without FP8."""
        return Heads(self.dtype, self.width, self.value_width, self.softcap, query_masks=self.query_masks)

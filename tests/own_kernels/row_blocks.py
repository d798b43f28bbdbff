from dataclasses import dataclass

from cubek.extending import Cause, Microkernel, Refusal, Size


@dataclass(frozen=True)
class RowBlocks(Microkernel):
    DEVICE_KIND = "cpu"
    DECLINE = "the block has more rows than the product"

    rows: int

    @classmethod
    def settings(cls, hardware):
        return [8, 32, 128]

    @classmethod
    def admits(cls, item):
        return None if item.dtype == "fp32" else Refusal(Cause.DTYPE, "needs fp32")

    @classmethod
    def candidates(cls, hardware, item, settings):
        if settings <= item.m:
            yield cls(settings)

    @property
    def cube_space(self):
        return Size(self.rows, 4096, 1)

    def estimate(self, item, cube_space, planes, estimate):
        estimate.operations = 2 * self.rows * item.n * item.k
        estimate.loaded_bytes = 4 * (self.rows + item.n) * item.k

    def launch(self, a, b, out):
        for start in range(0, a.shape[1], self.rows):
            out[:, start : start + self.rows] = a[:, start : start + self.rows] @ b

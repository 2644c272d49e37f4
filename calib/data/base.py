from calib.data.sample import Source

__all__ = ["Source"]

from release.shops import shop

__all__ = ["shop"]

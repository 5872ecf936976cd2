from modules import device

__all__ = ["device"]

"""The exception classes, named as in onnxruntime. They live here so that all three packages can raise them."""


class Error(Exception):
    """Base of every error that a user of gpu-ep can cause."""

    def __str__(self) -> str:
        """Names come from the model, and must not drive a terminal."""
        return "".join(x if x.isprintable() or x in "\n\t" else ascii(x)[1:-1] for x in super().__str__())


class Fail(Error):
    """The device or a compiler failed."""


class EPFail(Fail):
    """A provider that was asked for cannot start."""


class InvalidArgument(Error):
    """An input, an output name or an option is wrong."""


class MissingInput(InvalidArgument, ValueError):
    """A required input was not fed. It is a ValueError too, as in onnxruntime."""


class NoSuchFile(Error):
    """A file does not exist or cannot be read."""


class InvalidProtobuf(Error):
    """The file is not an ONNX model."""


class InvalidGraph(Error):
    """The model breaks the rules of ONNX."""


class NotImplemented(Error):
    """The model is valid, but needs something that gpu-ep lacks."""


# What a kernel or a shape rule raises when its operands do not fit.
OPERAND_ERRORS = (ValueError, IndexError, TypeError, ArithmeticError)

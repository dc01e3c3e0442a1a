"""The exceptions. The extensions raise them by name."""


class Error(RuntimeError):
    """The base of all that the compiler and the runtime raise."""


class CompileError(Error):
    """The compiler refused its input. The message holds the diagnostics."""


class ArgumentError(Error, ValueError):
    """A call was refused before anything ran."""


class InvalidModuleError(Error):
    """A compiled module is damaged, or of another kind or version."""


class UnavailableError(Error):
    """This machine lacks something that the module needs."""


class OutOfMemoryError(Error, MemoryError):
    """Memory ran out on the host or the GPU."""


class DeviceError(Error):
    """The CUDA driver reported a failure."""


class DataFaultError(Error):
    """A kernel met an expert id, slot or count out of range."""


class ReceiveBoundError(Error):
    """More rows would reach a rank than `receive_rows` allows."""


class CommunicationError(Error):
    """A rank is dead or stalled, or the transport failed. The communicator is then useless."""

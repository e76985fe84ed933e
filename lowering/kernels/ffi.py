"""The structures of XLA's C interface for custom calls, as far as kernels use them.

They follow `xla/ffi/api/c_api.h`, which jaxlib ships, and a test compares the two.
"""

import ctypes
import re
from ctypes import c_int32, c_int64
from ctypes import c_uint64 as c_address
from pathlib import Path

import jax

VERSION = 0, 3  # the one that we claim
_KNOWN = {(0, minor) for minor in range(3, 7)}  # the versions in which these structures are the same
METADATA, INSTANTIATE, INTERNAL_ERROR = 1, 0, 13


def header() -> str:
    return (Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text(encoding="utf-8")


def is_known() -> bool:
    """Whether this jaxlib has a version of the interface that we know."""
    try:
        return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header()))) in _KNOWN
    except OSError:
        return False


def _struct(name: str, *addresses: str, **others: type) -> type[ctypes.Structure]:
    """A structure that starts as XLA's all do. Fields given by position come first, and hold addresses."""
    first = dict.fromkeys(("struct_size", "extension_start", *addresses), c_address)
    return type(name, (ctypes.Structure,), {"_fields_": [*first.items(), *others.items()]})


Api_Version = _struct("Api_Version", major_version=c_int32, minor_version=c_int32)
Buffer = _struct("Buffer", dtype=c_int32, data=c_address)
Args = _struct("Args", size=c_int64, types=c_address, args=c_address)
Rets = _struct("Rets", size=c_int64, types=c_address, rets=c_address)
Attrs = _struct("Attrs", size=c_int64, types=c_address, names=c_address, attrs=c_address)
CallFrame = _struct("CallFrame", "api", "ctx", stage=c_int32, args=Args, rets=Rets, attrs=Attrs)
Error_Create_Args = _struct("Error_Create_Args", "message", errc=c_int32)
Error_Destroy_Args = _struct("Error_Destroy_Args", "error")
State_Set_Args = _struct("State_Set_Args", "ctx", stage=c_int32, type_id=c_address, state=c_address)
State_Get_Args = _struct("State_Get_Args", "ctx", stage=c_int32, type_id=c_address, state=c_address)
ThreadPool_Schedule_Args = _struct("ThreadPool_Schedule_Args", "ctx", "task", "data")
ThreadPool_NumThreads_Args = _struct("ThreadPool_NumThreads_Args", "ctx", "num_threads")
TypeInfo = _struct("TypeInfo", "deleter")
_FUNCTIONS = """internal_api Error_Create Error_GetDetails Error_Destroy Handler_Register Stream_Get
    Type_Register InvokeContext_Get State_Set State_Get DeviceMemory_Allocate DeviceMemory_Free
    ThreadPool_Schedule ThreadPool_NumThreads"""
Api = _struct("Api", api_version=Api_Version, **dict.fromkeys(_FUNCTIONS.split(), c_address))


class Scalar(ctypes.Structure):
    _fields_ = (("dtype", c_int32), ("value", c_address))


class Metadata(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_address),
        ("api_version", Api_Version),
        ("traits", c_int32),
        ("state_type_id", c_int64),
    )


class Metadata_Extension(ctypes.Structure):
    _fields_ = (("struct_size", c_address), ("type", c_int32), ("next", c_address), ("metadata", c_address))

//! The types of the C interface. Enumerations are plain integers, since C may pass any value.

use std::ffi::{c_int, c_void};
use weft_collectives::{Communicator, Gpu};

/// One rank of a job. One thread at a time may use it.
pub struct weftComm {
    pub(crate) communicator: Communicator,
    pub(crate) gpu: Option<Gpu>,
}

/// A communicator.
pub type weftComm_t = *mut weftComm;

/// A `cudaStream_t` or `CUstream`. A host communicator ignores it.
pub type weftStream_t = *mut c_void;

/// `weftSuccess` or an error, numbered as `ncclResult_t` is.
pub type weftResult_t = c_int;
/// No error.
pub const weftSuccess: weftResult_t = 0;
/// This host, its libraries, its GPU or its network devices failed.
pub const weftSystemError: weftResult_t = 2;
/// A bug in Weft.
pub const weftInternalError: weftResult_t = 3;
/// An argument is wrong. Nothing was sent, and the communicator is still usable.
pub const weftInvalidArgument: weftResult_t = 4;
/// A setting is wrong, or ranks disagree.
pub const weftInvalidUsage: weftResult_t = 5;
/// Another rank, or the path to it, failed.
pub const weftRemoteError: weftResult_t = 6;

/// Where a communicator's buffers live.
pub type weftMemory_t = c_int;
/// In host memory.
pub const weftHost: weftMemory_t = 0;
/// On the GPU that is current when the communicator is made. Its context must outlive it.
pub const weftCuda: weftMemory_t = 1;

/// The type of elements, numbered as `ncclDataType_t` is.
pub type weftDataType_t = c_int;
/// `int8_t`
pub const weftInt8: weftDataType_t = 0;
/// `uint8_t`
pub const weftUint8: weftDataType_t = 1;
/// `int32_t`
pub const weftInt32: weftDataType_t = 2;
/// `uint32_t`
pub const weftUint32: weftDataType_t = 3;
/// `int64_t`
pub const weftInt64: weftDataType_t = 4;
/// `uint64_t`
pub const weftUint64: weftDataType_t = 5;
/// IEEE half precision
pub const weftFloat16: weftDataType_t = 6;
/// `float`
pub const weftFloat32: weftDataType_t = 7;
/// `double`
pub const weftFloat64: weftDataType_t = 8;
/// The upper half of a `float`
pub const weftBfloat16: weftDataType_t = 9;

/// How elements are combined, numbered as `ncclRedOp_t` is. Integers wrap.
pub type weftRedOp_t = c_int;
/// The sum.
pub const weftSum: weftRedOp_t = 0;
/// The product.
pub const weftProd: weftRedOp_t = 1;
/// The greatest.
pub const weftMax: weftRedOp_t = 2;
/// The least.
pub const weftMin: weftRedOp_t = 3;
/// The sum, divided by the number of ranks.
pub const weftAvg: weftRedOp_t = 4;

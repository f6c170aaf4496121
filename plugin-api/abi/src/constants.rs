use core::ffi::{c_int, c_ulong};

/// What every call returns: NCCL's `ncclResult_t`.
pub type Code = c_int;

/// The call worked, or asks to be repeated.
pub const SUCCESS: Code = 0;
/// A CUDA call failed.
pub const UNHANDLED_CUDA_ERROR: Code = 1;
/// This host or one of its devices failed.
pub const SYSTEM_ERROR: Code = 2;
/// A bug.
pub const INTERNAL_ERROR: Code = 3;
/// One argument is out of range.
pub const INVALID_ARGUMENT: Code = 4;
/// The calls or settings are wrong together.
pub const INVALID_USAGE: Code = 5;
/// The peer or the path to it failed.
pub const REMOTE_ERROR: Code = 6;
/// Never for a plugin to return: NCCL takes it for success.
pub const IN_PROGRESS: Code = 7;
/// A deadline passed. Only recent releases know this code.
pub const TIMEOUT: Code = 8;

/// Host memory.
pub const PTR_HOST: c_int = 1;
/// GPU memory named by a pointer.
pub const PTR_CUDA: c_int = 2;
/// GPU memory named by a dma-buf.
pub const PTR_DMABUF: c_int = 4;

/// The size of the handle that `listen` writes. It may have any alignment.
pub const HANDLE_BYTES: usize = 128;
/// The receives in flight on one comm. Its sender holds `maxRecvs` times as many sends.
pub const MAX_REQUESTS: usize = 32;
/// The most members of a fused device in v9 to v11.
pub const MAX_FUSED_V9: usize = 4;
/// The most members of a fused device in v12.
pub const MAX_FUSED_V12: usize = 8;
/// What `irecv` finds in its request slot when the GPU watches the buffer itself.
pub const OPTIONAL_RECV_COMPLETION: usize = 1;
/// The traffic class of a communicator that chose none.
pub const TRAFFIC_CLASS_UNSET: c_int = -1;
/// The type of a device that needs no code in NCCL's kernels.
pub const DEVICE_HOST: c_int = 0;

/// The log level that prints nothing.
pub const LOG_NONE: c_int = 0;
/// The log level of NCCL's version line.
pub const LOG_VERSION: c_int = 1;
/// The log level of warnings. The latest is also the text of `ncclGetLastError`.
pub const LOG_WARN: c_int = 2;
/// The log level of `NCCL_DEBUG=INFO`.
pub const LOG_INFO: c_int = 3;
/// The log level of fatal errors.
pub const LOG_ABORT: c_int = 4;
/// The log level of traces.
pub const LOG_TRACE: c_int = 5;

/// The log flag of start-up, which is shown by default.
pub const SUBSYSTEM_INIT: c_ulong = 0x1;
/// The log flag of the network, which is hidden by default.
pub const SUBSYSTEM_NET: c_ulong = 0x10;
/// Every log flag.
pub const SUBSYSTEM_ALL: c_ulong = !0;

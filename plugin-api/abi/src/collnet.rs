//! The tables of CollNet, through which NCCL leaves a reduction across hosts to the network.

use crate::calls::*;
use crate::constants::Code;
use core::ffi::{c_char, c_int, c_void};

/// Runs for each communicator, after the net table's `init`. A failure turns CollNet off.
pub type CollInit =
    Option<unsafe extern "C" fn(context: *mut *mut c_void, comm_id: u64, logger: Logger) -> Code>;

/// Joins the group whose listeners wrote `handles`, one for each rank. It blocks.
pub type CollConnect = Option<
    unsafe extern "C" fn(
        handles: *mut *mut c_void,
        ranks: c_int,
        rank: c_int,
        listener: *mut c_void,
        comm: *mut *mut c_void,
    ) -> Code,
>;

/// Says whether an `ncclDataType_t` can be reduced with an `ncclRedOp_t`.
pub type ReduceSupport =
    Option<unsafe extern "C" fn(datatype: c_int, operator: c_int, supported: *mut c_int) -> Code>;

/// Starts an all-reduce of `count` elements. A null request means "offer it again".
pub type Iallreduce = Option<
    unsafe extern "C" fn(
        comm: *mut c_void,
        input: *mut c_void,
        output: *mut c_void,
        count: usize,
        datatype: c_int,
        operator: c_int,
        input_mhandle: *mut c_void,
        output_mhandle: *mut c_void,
        request: *mut *mut c_void,
    ) -> Code,
>;

/// One part of a buffer that is in several.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferPart {
    /// Its registration.
    pub mhandle: *mut c_void,
    /// Its first byte.
    pub address: *mut c_void,
    /// Its length in bytes.
    pub size: usize,
}

/// Optional. Starts one window of an all-gather.
pub type Iallgather = Option<
    unsafe extern "C" fn(
        comm: *mut c_void,
        input: *mut c_void,
        part_count: c_int,
        output_parts: *mut BufferPart,
        bytes_per_rank: usize,
        window_offset: usize,
        window_bytes: usize,
        input_mhandle: *mut c_void,
        request: *mut *mut c_void,
    ) -> Code,
>;

/// Optional. Starts one window of a reduce-scatter.
pub type Ireducescatter = Option<
    unsafe extern "C" fn(
        comm: *mut c_void,
        part_count: c_int,
        input_parts: *mut BufferPart,
        output: *mut c_void,
        bytes_per_rank: usize,
        window_offset: usize,
        window_bytes: usize,
        datatype: c_int,
        operator: c_int,
        output_mhandle: *mut c_void,
        request: *mut *mut c_void,
    ) -> Code,
>;

/// Makes a result visible to the GPU. A null request means "done".
pub type CollFlush = Option<
    unsafe extern "C" fn(
        comm: *mut c_void,
        data: *mut c_void,
        size: c_int,
        mhandle: *mut c_void,
        request: *mut *mut c_void,
    ) -> Code,
>;

/// `ncclCollNetPlugin_v11`, which NCCL binds from 2.28.
#[expect(missing_docs, reason = "each slot is documented by its type")]
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CollNetV11 {
    pub name: *const c_char,
    pub init: CollInit,
    pub devices: Devices,
    pub get_properties: GetPropertiesV11,
    pub listen: ListenV11,
    pub connect: CollConnect,
    pub reduce_support: ReduceSupport,
    pub reg_mr: RegMrV8,
    pub reg_mr_dma_buf: RegMrDmaBuf,
    pub dereg_mr: DeregMr,
    pub iallreduce: Iallreduce,
    pub iallgather: Iallgather,
    pub ireducescatter: Ireducescatter,
    pub iflush: CollFlush,
    pub test: Test,
    pub close_coll: Close,
    pub close_listen: Close,
    pub make_v_device: MakeVDeviceV9,
    pub finalize: Finalize,
}

/// `ncclCollNetPlugin_v12`, which NCCL binds from 2.30.
#[expect(missing_docs, reason = "each slot is documented by its type")]
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CollNetV12 {
    pub name: *const c_char,
    pub init: CollInit,
    pub devices: Devices,
    pub get_properties: GetPropertiesV12,
    pub listen: ListenV11,
    pub connect: CollConnect,
    pub reduce_support: ReduceSupport,
    pub reg_mr: RegMrV8,
    pub reg_mr_dma_buf: RegMrDmaBuf,
    pub dereg_mr: DeregMr,
    pub iallreduce: Iallreduce,
    pub iallgather: Iallgather,
    pub ireducescatter: Ireducescatter,
    pub iflush: CollFlush,
    pub test: Test,
    pub close_coll: Close,
    pub close_listen: Close,
    pub make_v_device: MakeVDeviceV12,
    pub finalize: Finalize,
}

//! The type of each slot, named after the version that introduced it. Any slot of someone else's
//! table may be null.

use crate::constants::Code;
use crate::structs::*;
use core::ffi::{c_char, c_int, c_ulong, c_void};

/// NCCL's logger, which formats as `printf` does and cuts lines near 1024 bytes.
pub type Logger = Option<
    unsafe extern "C" fn(
        level: c_int,
        flags: c_ulong,
        file: *const c_char,
        line: c_int,
        format: *const c_char,
        ...
    ),
>;

/// Starts, updates or stops a profiler event.
pub type ProfilerCallback = Option<
    unsafe extern "C" fn(
        event: *mut *mut c_void,
        action: c_int,
        handle: *mut c_void,
        plugin_id: i64,
        payload: *mut c_void,
    ) -> Code,
>;

/// Prepares the plugin, once for each time that it is loaded.
pub type InitV6 = Option<unsafe extern "C" fn(logger: Logger) -> Code>;

/// Adds the profiler.
pub type InitV10 = Option<unsafe extern "C" fn(logger: Logger, profiler: ProfilerCallback) -> Code>;

/// Runs for each communicator and yields its context. `config` is only borrowed.
pub type InitV11 = Option<
    unsafe extern "C" fn(
        context: *mut *mut c_void,
        comm_id: u64,
        config: *mut CommConfig,
        logger: Logger,
        profiler: ProfilerCallback,
    ) -> Code,
>;

/// Counts the devices, fused ones included.
pub type Devices = Option<unsafe extern "C" fn(count: *mut c_int) -> Code>;

/// Describes a device in the layout of v6.
pub type GetPropertiesV6 =
    Option<unsafe extern "C" fn(device: c_int, properties: *mut PropertiesV6) -> Code>;

/// Describes a device in the layout of v7.
pub type GetPropertiesV7 =
    Option<unsafe extern "C" fn(device: c_int, properties: *mut PropertiesV7) -> Code>;

/// Describes a device in the layout of v8.
pub type GetPropertiesV8 =
    Option<unsafe extern "C" fn(device: c_int, properties: *mut PropertiesV8) -> Code>;

/// Describes a device in the layout of v9.
pub type GetPropertiesV9 =
    Option<unsafe extern "C" fn(device: c_int, properties: *mut PropertiesV9) -> Code>;

/// Describes a device in the layout of v11.
pub type GetPropertiesV11 =
    Option<unsafe extern "C" fn(device: c_int, properties: *mut PropertiesV11) -> Code>;

/// Describes a device in the layout of v12.
pub type GetPropertiesV12 =
    Option<unsafe extern "C" fn(device: c_int, properties: *mut PropertiesV12) -> Code>;

/// Writes a handle for one sender, and yields its listener at once.
pub type ListenV6 = Option<
    unsafe extern "C" fn(device: c_int, handle: *mut c_void, listener: *mut *mut c_void) -> Code,
>;

/// Adds the context.
pub type ListenV11 = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        device: c_int,
        handle: *mut c_void,
        listener: *mut *mut c_void,
    ) -> Code,
>;

/// Yields a sending comm, or null for "call again with the same handle".
pub type ConnectV6 = Option<
    unsafe extern "C" fn(device: c_int, handle: *mut c_void, comm: *mut *mut c_void) -> Code,
>;

/// Adds the device handle, which may be null.
pub type ConnectV7 = Option<
    unsafe extern "C" fn(
        device: c_int,
        handle: *mut c_void,
        comm: *mut *mut c_void,
        device_handle: *mut *mut DeviceHandle,
    ) -> Code,
>;

/// Adds the communicator's configuration.
pub type ConnectV10 = Option<
    unsafe extern "C" fn(
        device: c_int,
        config: *mut CommConfig,
        handle: *mut c_void,
        comm: *mut *mut c_void,
        device_handle: *mut *mut DeviceHandle,
    ) -> Code,
>;

/// Takes the context in place of the configuration.
pub type ConnectV11 = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        device: c_int,
        handle: *mut c_void,
        comm: *mut *mut c_void,
        device_handle: *mut *mut DeviceHandle,
    ) -> Code,
>;

/// Yields a receiving comm, or null for "call again".
pub type AcceptV6 =
    Option<unsafe extern "C" fn(listener: *mut c_void, comm: *mut *mut c_void) -> Code>;

/// Adds the device handle, which may be null.
pub type AcceptV7 = Option<
    unsafe extern "C" fn(
        listener: *mut c_void,
        comm: *mut *mut c_void,
        device_handle: *mut *mut DeviceHandle,
    ) -> Code,
>;

/// Registers memory with a comm, perhaps while another thread moves data on it.
pub type RegMrV6 = Option<
    unsafe extern "C" fn(
        comm: *mut c_void,
        address: *mut c_void,
        len: c_int,
        kind: c_int,
        mhandle: *mut *mut c_void,
    ) -> Code,
>;

/// Widens the length.
pub type RegMrV8 = Option<
    unsafe extern "C" fn(
        comm: *mut c_void,
        address: *mut c_void,
        len: usize,
        kind: c_int,
        mhandle: *mut *mut c_void,
    ) -> Code,
>;

/// Optional. Registers memory by its dma-buf, whose descriptor is only borrowed.
pub type RegMrDmaBuf = Option<
    unsafe extern "C" fn(
        comm: *mut c_void,
        address: *mut c_void,
        len: usize,
        kind: c_int,
        offset: u64,
        fd: c_int,
        mhandle: *mut *mut c_void,
    ) -> Code,
>;

/// Ends a registration. The memory may be freed next, even with requests pending.
pub type DeregMr = Option<unsafe extern "C" fn(comm: *mut c_void, mhandle: *mut c_void) -> Code>;

/// Starts a send. A null request means "offer it again".
pub type IsendV6 = Option<
    unsafe extern "C" fn(
        comm: *mut c_void,
        data: *mut c_void,
        size: c_int,
        tag: c_int,
        mhandle: *mut c_void,
        request: *mut *mut c_void,
    ) -> Code,
>;

/// Widens the size.
pub type IsendV9 = Option<
    unsafe extern "C" fn(
        comm: *mut c_void,
        data: *mut c_void,
        size: usize,
        tag: c_int,
        mhandle: *mut c_void,
        request: *mut *mut c_void,
    ) -> Code,
>;

/// Adds a profiler handle.
pub type IsendV10 = Option<
    unsafe extern "C" fn(
        comm: *mut c_void,
        data: *mut c_void,
        size: usize,
        tag: c_int,
        mhandle: *mut c_void,
        phandle: *mut c_void,
        request: *mut *mut c_void,
    ) -> Code,
>;

/// Starts one receive into `count` buffers. A null request means "offer it again".
pub type IrecvV6 = Option<
    unsafe extern "C" fn(
        comm: *mut c_void,
        count: c_int,
        data: *mut *mut c_void,
        sizes: *mut c_int,
        tags: *mut c_int,
        mhandles: *mut *mut c_void,
        request: *mut *mut c_void,
    ) -> Code,
>;

/// Widens the sizes. The request slot may arrive holding `OPTIONAL_RECV_COMPLETION`.
pub type IrecvV9 = Option<
    unsafe extern "C" fn(
        comm: *mut c_void,
        count: c_int,
        data: *mut *mut c_void,
        sizes: *mut usize,
        tags: *mut c_int,
        mhandles: *mut *mut c_void,
        request: *mut *mut c_void,
    ) -> Code,
>;

/// Adds an array of profiler handles, which may be null.
pub type IrecvV10 = Option<
    unsafe extern "C" fn(
        comm: *mut c_void,
        count: c_int,
        data: *mut *mut c_void,
        sizes: *mut usize,
        tags: *mut c_int,
        mhandles: *mut *mut c_void,
        phandles: *mut *mut c_void,
        request: *mut *mut c_void,
    ) -> Code,
>;

/// Makes a finished receive visible to the GPU. A null request means "done".
pub type Iflush = Option<
    unsafe extern "C" fn(
        comm: *mut c_void,
        count: c_int,
        data: *mut *mut c_void,
        sizes: *mut c_int,
        mhandles: *mut *mut c_void,
        request: *mut *mut c_void,
    ) -> Code,
>;

/// Polls a request. `sizes` is null, or has room for one length a message.
pub type Test =
    Option<unsafe extern "C" fn(request: *mut c_void, done: *mut c_int, sizes: *mut c_int) -> Code>;

/// Closes a comm or a listener, which may be null.
pub type Close = Option<unsafe extern "C" fn(object: *mut c_void) -> Code>;

/// Optional. Copies a registration to the GPU, for device offload.
pub type GetDeviceMr = Option<
    unsafe extern "C" fn(
        comm: *mut c_void,
        mhandle: *mut c_void,
        device_mhandle: *mut *mut c_void,
    ) -> Code,
>;

/// Optional. Says that the GPU has finished with a receive, for device offload.
pub type IrecvConsumed =
    Option<unsafe extern "C" fn(comm: *mut c_void, count: c_int, request: *mut c_void) -> Code>;

/// Optional. Adds a device that stands for several, at the next index.
pub type MakeVDeviceV9 =
    Option<unsafe extern "C" fn(device: *mut c_int, members: *mut VDevicePropsV9) -> Code>;

/// Allows more members.
pub type MakeVDeviceV12 =
    Option<unsafe extern "C" fn(device: *mut c_int, members: *mut VDevicePropsV12) -> Code>;

/// Ends a context. It is null after a failed `init`.
pub type Finalize = Option<unsafe extern "C" fn(context: *mut c_void) -> Code>;

/// Optional. Hints at the traffic to come.
pub type SetNetAttr =
    Option<unsafe extern "C" fn(context: *mut c_void, attributes: *mut NetAttr) -> Code>;

//! The function table of each version. Slots are only ever appended.

#![expect(missing_docs, reason = "each slot is documented by its type")]

use crate::calls::*;
use crate::collnet::{CollNetV11, CollNetV12};
use core::ffi::c_char;

/// `ncclNetPlugin_v6`, which NCCL binds from 2.13.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NetV6 {
    pub name: *const c_char,
    pub init: InitV6,
    pub devices: Devices,
    pub get_properties: GetPropertiesV6,
    pub listen: ListenV6,
    pub connect: ConnectV6,
    pub accept: AcceptV6,
    pub reg_mr: RegMrV6,
    pub reg_mr_dma_buf: RegMrDmaBuf,
    pub dereg_mr: DeregMr,
    pub isend: IsendV6,
    pub irecv: IrecvV6,
    pub iflush: Iflush,
    pub test: Test,
    pub close_send: Close,
    pub close_recv: Close,
    pub close_listen: Close,
}

/// `ncclNetPlugin_v7`, which NCCL binds from 2.19.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NetV7 {
    pub name: *const c_char,
    pub init: InitV6,
    pub devices: Devices,
    pub get_properties: GetPropertiesV7,
    pub listen: ListenV6,
    pub connect: ConnectV7,
    pub accept: AcceptV7,
    pub reg_mr: RegMrV6,
    pub reg_mr_dma_buf: RegMrDmaBuf,
    pub dereg_mr: DeregMr,
    pub isend: IsendV6,
    pub irecv: IrecvV6,
    pub iflush: Iflush,
    pub test: Test,
    pub close_send: Close,
    pub close_recv: Close,
    pub close_listen: Close,
    pub get_device_mr: GetDeviceMr,
    pub irecv_consumed: IrecvConsumed,
}

/// `ncclNetPlugin_v8`, which NCCL binds from 2.20.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NetV8 {
    pub name: *const c_char,
    pub init: InitV6,
    pub devices: Devices,
    pub get_properties: GetPropertiesV8,
    pub listen: ListenV6,
    pub connect: ConnectV7,
    pub accept: AcceptV7,
    pub reg_mr: RegMrV8,
    pub reg_mr_dma_buf: RegMrDmaBuf,
    pub dereg_mr: DeregMr,
    pub isend: IsendV6,
    pub irecv: IrecvV6,
    pub iflush: Iflush,
    pub test: Test,
    pub close_send: Close,
    pub close_recv: Close,
    pub close_listen: Close,
    pub get_device_mr: GetDeviceMr,
    pub irecv_consumed: IrecvConsumed,
}

/// `ncclNetPlugin_v9`, which NCCL binds from 2.24.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NetV9 {
    pub name: *const c_char,
    pub init: InitV6,
    pub devices: Devices,
    pub get_properties: GetPropertiesV9,
    pub listen: ListenV6,
    pub connect: ConnectV7,
    pub accept: AcceptV7,
    pub reg_mr: RegMrV8,
    pub reg_mr_dma_buf: RegMrDmaBuf,
    pub dereg_mr: DeregMr,
    pub isend: IsendV9,
    pub irecv: IrecvV9,
    pub iflush: Iflush,
    pub test: Test,
    pub close_send: Close,
    pub close_recv: Close,
    pub close_listen: Close,
    pub get_device_mr: GetDeviceMr,
    pub irecv_consumed: IrecvConsumed,
    pub make_v_device: MakeVDeviceV9,
}

/// `ncclNetPlugin_v10`, which NCCL binds from 2.26.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NetV10 {
    pub name: *const c_char,
    pub init: InitV10,
    pub devices: Devices,
    pub get_properties: GetPropertiesV9,
    pub listen: ListenV6,
    pub connect: ConnectV10,
    pub accept: AcceptV7,
    pub reg_mr: RegMrV8,
    pub reg_mr_dma_buf: RegMrDmaBuf,
    pub dereg_mr: DeregMr,
    pub isend: IsendV10,
    pub irecv: IrecvV10,
    pub iflush: Iflush,
    pub test: Test,
    pub close_send: Close,
    pub close_recv: Close,
    pub close_listen: Close,
    pub get_device_mr: GetDeviceMr,
    pub irecv_consumed: IrecvConsumed,
    pub make_v_device: MakeVDeviceV9,
}

/// `ncclNetPlugin_v11`, which NCCL binds from 2.28.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NetV11 {
    pub name: *const c_char,
    pub init: InitV11,
    pub devices: Devices,
    pub get_properties: GetPropertiesV11,
    pub listen: ListenV11,
    pub connect: ConnectV11,
    pub accept: AcceptV7,
    pub reg_mr: RegMrV8,
    pub reg_mr_dma_buf: RegMrDmaBuf,
    pub dereg_mr: DeregMr,
    pub isend: IsendV10,
    pub irecv: IrecvV10,
    pub iflush: Iflush,
    pub test: Test,
    pub close_send: Close,
    pub close_recv: Close,
    pub close_listen: Close,
    pub get_device_mr: GetDeviceMr,
    pub irecv_consumed: IrecvConsumed,
    pub make_v_device: MakeVDeviceV9,
    pub finalize: Finalize,
    pub set_net_attr: SetNetAttr,
}

/// `ncclNetPlugin_v12`, which NCCL binds from 2.30.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NetV12 {
    pub name: *const c_char,
    pub init: InitV11,
    pub devices: Devices,
    pub get_properties: GetPropertiesV12,
    pub listen: ListenV11,
    pub connect: ConnectV11,
    pub accept: AcceptV7,
    pub reg_mr: RegMrV8,
    pub reg_mr_dma_buf: RegMrDmaBuf,
    pub dereg_mr: DeregMr,
    pub isend: IsendV10,
    pub irecv: IrecvV10,
    pub iflush: Iflush,
    pub test: Test,
    pub close_send: Close,
    pub close_recv: Close,
    pub close_listen: Close,
    pub get_device_mr: GetDeviceMr,
    pub irecv_consumed: IrecvConsumed,
    pub make_v_device: MakeVDeviceV12,
    pub finalize: Finalize,
    pub set_net_attr: SetNetAttr,
}

macro_rules! shareable {
    ($($table:ty),+) => {$(
        // SAFETY: the only data pointer is the name, a constant string.
        unsafe impl Send for $table {}
        // SAFETY: as for `Send`.
        unsafe impl Sync for $table {}
    )+};
}
shareable!(NetV6, NetV7, NetV8, NetV9, NetV10, NetV11, NetV12, CollNetV11, CollNetV12);

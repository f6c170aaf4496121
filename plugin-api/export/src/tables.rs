//! The table of each version: the same entry points, in that version's types.

use crate::{Plugin, comm, setup};
use weft_abi::{NetV6, NetV7, NetV8, NetV9, NetV10, NetV11, NetV12};

/// Fills the slots that every version shares, then those given, and leaves the rest null.
macro_rules! table {
    ($function:ident -> $table:ident { $($slot:ident: $entry:expr,)+ } $(without $($absent:ident),+)?) => {
        pub const fn $function<P: Plugin>() -> $table {
            $table {
                name: P::NAME,
                devices: Some(setup::devices),
                get_properties: Some(setup::get_properties),
                reg_mr: Some(comm::reg_mr),
                reg_mr_dma_buf: Some(comm::reg_mr_dma_buf),
                dereg_mr: Some(comm::dereg_mr),
                iflush: Some(comm::iflush),
                test: Some(comm::test),
                close_send: Some(crate::guard::close::<comm::Comm>),
                close_recv: Some(crate::guard::close::<comm::Comm>),
                close_listen: Some(setup::close_listen),
                $($slot: Some($entry),)+
                $($($absent: None,)+)?
            }
        }
    };
}

table!(v6 -> NetV6 {
    init: setup::init_v6::<P>,
    listen: setup::listen_v6,
    connect: setup::connect_v6,
    accept: setup::accept_v6,
    isend: comm::isend,
    irecv: comm::irecv,
});

table!(v7 -> NetV7 {
    init: setup::init_v6::<P>,
    listen: setup::listen_v6,
    connect: setup::connect_v7,
    accept: setup::accept_v7,
    isend: comm::isend,
    irecv: comm::irecv,
} without get_device_mr, irecv_consumed);

table!(v8 -> NetV8 {
    init: setup::init_v6::<P>,
    listen: setup::listen_v6,
    connect: setup::connect_v7,
    accept: setup::accept_v7,
    isend: comm::isend,
    irecv: comm::irecv,
} without get_device_mr, irecv_consumed);

table!(v9 -> NetV9 {
    init: setup::init_v9::<P>,
    listen: setup::listen_v6,
    connect: setup::connect_v7,
    accept: setup::accept_v7,
    isend: comm::isend,
    irecv: comm::irecv,
    make_v_device: setup::make_v_device_v9,
} without get_device_mr, irecv_consumed);

table!(v10 -> NetV10 {
    init: setup::init_v10::<P>,
    listen: setup::listen_v6,
    connect: setup::connect_v10,
    accept: setup::accept_v7,
    isend: comm::isend_v10,
    irecv: comm::irecv_v10,
    make_v_device: setup::make_v_device_v10,
} without get_device_mr, irecv_consumed);

table!(v11 -> NetV11 {
    init: setup::init_v11::<P>,
    listen: setup::listen_v11,
    connect: setup::connect_v11,
    accept: setup::accept_v7,
    isend: comm::isend_v10,
    irecv: comm::irecv_v10,
    make_v_device: setup::make_v_device_v10,
    finalize: setup::finalize,
} without get_device_mr, irecv_consumed, set_net_attr);

table!(v12 -> NetV12 {
    init: setup::init_v11::<P>,
    listen: setup::listen_v11,
    connect: setup::connect_v11,
    accept: setup::accept_v7,
    isend: comm::isend_v10,
    irecv: comm::irecv_v10,
    make_v_device: setup::make_v_device_v12,
    finalize: setup::finalize,
} without get_device_mr, irecv_consumed, set_net_attr);

//! NCCL's CollNet tables, behind which the ranks reduce among themselves in host memory.
//!
//! The devices, contexts and listeners are those of the net tables. As there, an entry point trusts
//! its caller that a pointer which is not null is valid, and that a comm or request is live.

mod calls;
mod offer;
mod setup;

pub use offer::{decide, is_offered};

use weft_abi::{CollNetV11, CollNetV12};
use weft_export::shared;

macro_rules! table {
    ($table:ident, $make_v_device:path) => {
        $table {
            name: c"weft".as_ptr(),
            init: Some(setup::init),
            devices: Some(setup::devices),
            get_properties: Some(shared::get_properties),
            listen: Some(shared::listen_v11),
            connect: Some(setup::connect),
            reduce_support: Some(calls::reduce_support),
            reg_mr: Some(calls::reg_mr),
            reg_mr_dma_buf: None,
            dereg_mr: Some(calls::dereg_mr),
            iallreduce: Some(calls::iallreduce),
            iallgather: None,
            ireducescatter: None,
            iflush: Some(calls::iflush),
            test: Some(calls::test),
            close_coll: Some(shared::close::<calls::Comm>),
            close_listen: Some(shared::close_listen),
            make_v_device: Some($make_v_device),
            finalize: Some(setup::finalize),
        }
    };
}

#[unsafe(export_name = "ncclCollNetPlugin_v11")]
static V11: CollNetV11 = table!(CollNetV11, shared::make_v_device_v10);

#[unsafe(export_name = "ncclCollNetPlugin_v12")]
static V12: CollNetV12 = table!(CollNetV12, shared::make_v_device_v12);

//! Keeps the cxi provider from calling CUDA while it makes progress.
//!
//! It allocates buffers for unexpected messages as it needs them, and passes each to
//! `cudaHostRegister`, whatever `FI_OPT_CUDA_API_PERMITTED` says. That call can wait for NCCL's
//! kernel, which waits for the message.

use crate::offer::Offer;
use crate::sys::FI_HMEM;
use weft_core::Env;
use weft_core::settings::Value;

/// The provider's own way to turn that off.
pub const SWITCH: &str = "FI_CXI_DISABLE_HOST_REGISTER";

/// Where the switch is off, gets its effect by taking `FI_HMEM` from the receive side of `offer`.
///
/// In libfabric 1.21 to 2.6 those calls are all that cxi does with that bit. The domain's
/// capabilities, which stay, decide whether GPU memory can be registered.
pub fn avoid(offer: &mut Offer, env: &Env) {
    // libfabric spells on and off as our own settings do, but strips no quotes or spaces.
    let is_switched = env.raw(SWITCH).and_then(bool::parse) == Some(true);
    if offer.core() == "cxi" && !is_switched {
        // SAFETY: every `fi_info` has these attributes, and this one is borrowed mutably.
        unsafe { (*(*offer.raw()).rx_attr).caps &= !FI_HMEM };
    }
}

//! What a library's CollNet tables share with its net tables: the guard, the devices, the
//! contexts and the listeners.

pub use crate::guard::{Guard, close, guarded, null, output, refuse_null};
pub use crate::setup::{close_listen, devices, get_properties, listen_v11};
pub use crate::setup::{make_v_device_v10, make_v_device_v12};

use crate::plugin::{self, Key, Listening};
use std::ffi::c_void;
use std::sync::{Arc, PoisonError};
use weft_core::transport::{Listener, Transport};
use weft_core::{DeviceId, Qos, Result, error};

/// The context that the net table last gave to the communicator with this `id`.
pub fn context_of(id: u64) -> Option<*mut c_void> {
    plugin::with(|state| Ok(state.context_of(id))).ok().flatten().map(Key::pointer)
}

/// A listener, with all that it takes to make more connections beside it.
pub struct TakenListener {
    pub listener: Box<dyn Listener>,
    pub transport: &'static dyn Transport,
    pub device: DeviceId,
    pub qos: Qos,
}

/// Takes over what [`listen_v11`] made. A later [`close_listen`] of it does nothing.
pub fn take_listener(listener: *mut c_void) -> Result<TakenListener> {
    plugin::with(|state| {
        let listening = state.listeners.remove(&Key::of(listener)).and_then(Arc::into_inner);
        let Listening { listener, context, device, .. } =
            listening.ok_or_else(|| error!(Argument, "the listener is NULL, closed or in use"))?;
        let listener = listener.into_inner().unwrap_or_else(PoisonError::into_inner);
        Ok(TakenListener { listener, transport: state.transport, device, qos: state.qos(context) })
    })
}

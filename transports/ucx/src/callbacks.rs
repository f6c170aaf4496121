//! Queues what UCX's callbacks report, since they run inside any of its calls.

use crate::api::Ucp;
use crate::sys::*;
use std::ffi::c_void;
use std::ptr;

/// No message is longer, whatever the peer's settings.
pub const MAX_MESSAGE: usize = weft_mux::longest_message(64 << 10);
const BLOCK_LEN: usize = 1024;

#[derive(Clone, Copy)]
pub enum CallbackEvent {
    /// The next `len` bytes of the queued messages.
    Message {
        len: usize,
    },
    Ended {
        request_id: usize,
        status: ucs_status_t,
        len: usize,
        tag: u64,
    },
    Lost(ucp_ep_h, ucs_status_t),
}

/// What a request carries to its callback.
pub struct RequestContext {
    queue: *mut CallbackQueue,
    number: usize,
    /// Null unless it is pending.
    pub request: *mut c_void,
}

pub struct CallbackQueue {
    ucp: Ucp,
    pub events: Vec<CallbackEvent>,
    pub message_bytes: Vec<u8>,
    /// In blocks that never move.
    request_contexts: Vec<*mut [RequestContext; BLOCK_LEN]>,
}

impl CallbackQueue {
    /// The caller owns the result as a box, and may borrow it only between calls into UCX.
    pub fn new(ucp: Ucp) -> *mut Self {
        let (events, message_bytes) =
            (Vec::with_capacity(BLOCK_LEN), Vec::with_capacity(4 * MAX_MESSAGE));
        Box::into_raw(Box::new(Self { ucp, events, message_bytes, request_contexts: Vec::new() }))
    }

    /// # Safety
    /// `queue` must come from [`new`](Self::new), and not be borrowed.
    #[inline]
    pub unsafe fn request_context(queue: *mut Self, number: usize) -> *mut RequestContext {
        // SAFETY: `queue` is a live box that nothing else borrows.
        let blocks = unsafe { &mut (*queue).request_contexts };
        while number >= blocks.len() * BLOCK_LEN {
            let first = blocks.len() * BLOCK_LEN;
            let context =
                |index| RequestContext { queue, number: first + index, request: ptr::null_mut() };
            blocks.push(Box::into_raw(Box::new(std::array::from_fn(context))));
        }
        blocks[number / BLOCK_LEN].cast::<RequestContext>().wrapping_add(number % BLOCK_LEN)
    }

    /// How many request contexts there are.
    pub fn request_contexts(&self) -> usize {
        self.request_contexts.len() * BLOCK_LEN
    }
}

impl Drop for CallbackQueue {
    fn drop(&mut self) {
        // SAFETY: each came from a box, and the worker that held them is gone.
        self.request_contexts.drain(..).for_each(|block| drop(unsafe { Box::from_raw(block) }));
    }
}

unsafe fn end(
    request: *mut c_void,
    context: *mut c_void,
    status: ucs_status_t,
    len: usize,
    tag: u64,
) {
    // SAFETY: every request is started with a request context, and nothing is borrowed during a UCX
    // call.
    unsafe {
        let context = &mut *context.cast::<RequestContext>();
        (*context.queue).events.push(CallbackEvent::Ended {
            request_id: context.number,
            status,
            len,
            tag,
        });
        context.request = ptr::null_mut();
        ((*context.queue).ucp.ucp_request_free)(request);
    }
}

pub unsafe extern "C" fn on_sent(request: *mut c_void, status: ucs_status_t, context: *mut c_void) {
    // SAFETY: these are a callback's arguments.
    unsafe { end(request, context, status, 0, 0) }
}

pub unsafe extern "C" fn on_received(
    request: *mut c_void,
    status: ucs_status_t,
    info: *const ucp_tag_recv_info_t,
    context: *mut c_void,
) {
    // SAFETY: these are a callback's arguments, and `info` is valid after a success.
    unsafe {
        let (len, tag) =
            if status == UCS_OK { ((*info).length, (*info).sender_tag) } else { (0, 0) };
        end(request, context, status, len, tag);
    }
}

pub unsafe extern "C" fn on_message(
    queue: *mut c_void,
    _header: *const c_void,
    _header_len: usize,
    data: *mut c_void,
    len: usize,
    param: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: the handler was set with a callback queue, and unless the message is a rendezvous,
    // `data` and `len` describe its bytes.
    unsafe {
        let is_eager = (*param).recv_attr & u64::from(UCP_AM_RECV_ATTR_FLAG_RNDV) == 0;
        if is_eager && (1..=MAX_MESSAGE).contains(&len) {
            let queue = &mut *queue.cast::<CallbackQueue>();
            queue.message_bytes.extend_from_slice(std::slice::from_raw_parts(data.cast(), len));
            queue.events.push(CallbackEvent::Message { len });
        }
    }
    UCS_OK
}

pub unsafe extern "C" fn on_lost(queue: *mut c_void, endpoint: ucp_ep_h, status: ucs_status_t) {
    // SAFETY: the handler was set with a callback queue.
    unsafe { (*queue.cast::<CallbackQueue>()).events.push(CallbackEvent::Lost(endpoint, status)) };
}

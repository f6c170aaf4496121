//! Where UCX's callbacks leave what they are told, since they run inside any of its calls.

use crate::api::Ucp;
use crate::sys::*;
use std::ffi::c_void;
use std::ptr;

/// No message is longer, whatever the peer's settings.
pub const MAX_MESSAGE: usize = weft_mux::longest_message(64 << 10);
const EXPECTED: usize = 1024;

#[derive(Clone, Copy)]
pub enum News {
    /// The next `len` bytes of the mail.
    Message {
        len: usize,
    },
    Ended {
        ticket: usize,
        status: ucs_status_t,
        len: usize,
        tag: u64,
    },
    Lost(ucp_ep_h, ucs_status_t),
}

/// What a request carries to its callback.
pub struct Ticket {
    tray: *mut Tray,
    number: usize,
    /// Null unless it is pending.
    pub request: *mut c_void,
}

pub struct Tray {
    ucp: Ucp,
    pub news: Vec<News>,
    pub mail: Vec<u8>,
    /// In blocks that never move.
    tickets: Vec<*mut [Ticket; EXPECTED]>,
}

impl Tray {
    /// The caller owns the result as a box, and may borrow it only between calls into UCX.
    pub fn new(ucp: Ucp) -> *mut Self {
        let (news, mail) = (Vec::with_capacity(EXPECTED), Vec::with_capacity(4 * MAX_MESSAGE));
        Box::into_raw(Box::new(Self { ucp, news, mail, tickets: Vec::new() }))
    }

    /// # Safety
    /// `tray` must come from [`new`](Self::new), and not be borrowed.
    #[inline]
    pub unsafe fn ticket(tray: *mut Self, number: usize) -> *mut Ticket {
        // SAFETY: the caller's promise.
        let blocks = unsafe { &mut (*tray).tickets };
        while number >= blocks.len() * EXPECTED {
            let first = blocks.len() * EXPECTED;
            let ticket = |index| Ticket { tray, number: first + index, request: ptr::null_mut() };
            blocks.push(Box::into_raw(Box::new(std::array::from_fn(ticket))));
        }
        blocks[number / EXPECTED].cast::<Ticket>().wrapping_add(number % EXPECTED)
    }

    /// How many tickets there are.
    pub fn tickets(&self) -> usize {
        self.tickets.len() * EXPECTED
    }
}

impl Drop for Tray {
    fn drop(&mut self) {
        // SAFETY: each came from a box, and the worker that held them is gone.
        self.tickets.drain(..).for_each(|block| drop(unsafe { Box::from_raw(block) }));
    }
}

unsafe fn end(
    request: *mut c_void,
    ticket: *mut c_void,
    status: ucs_status_t,
    len: usize,
    tag: u64,
) {
    // SAFETY: every request is started with a ticket, and nothing is borrowed during a UCX call.
    unsafe {
        let ticket = &mut *ticket.cast::<Ticket>();
        (*ticket.tray).news.push(News::Ended { ticket: ticket.number, status, len, tag });
        ticket.request = ptr::null_mut();
        ((*ticket.tray).ucp.ucp_request_free)(request);
    }
}

pub unsafe extern "C" fn on_sent(request: *mut c_void, status: ucs_status_t, ticket: *mut c_void) {
    // SAFETY: these are a callback's arguments.
    unsafe { end(request, ticket, status, 0, 0) }
}

pub unsafe extern "C" fn on_received(
    request: *mut c_void,
    status: ucs_status_t,
    info: *const ucp_tag_recv_info_t,
    ticket: *mut c_void,
) {
    // SAFETY: these are a callback's arguments, and `info` is valid after a success.
    unsafe {
        let (len, tag) =
            if status == UCS_OK { ((*info).length, (*info).sender_tag) } else { (0, 0) };
        end(request, ticket, status, len, tag);
    }
}

pub unsafe extern "C" fn on_message(
    tray: *mut c_void,
    _header: *const c_void,
    _header_len: usize,
    data: *mut c_void,
    len: usize,
    param: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: the handler was set with a tray, and unless the message is a rendezvous, `data` and
    // `len` describe its bytes.
    unsafe {
        let is_eager = (*param).recv_attr & u64::from(UCP_AM_RECV_ATTR_FLAG_RNDV) == 0;
        if is_eager && (1..=MAX_MESSAGE).contains(&len) {
            let tray = &mut *tray.cast::<Tray>();
            tray.mail.extend_from_slice(std::slice::from_raw_parts(data.cast(), len));
            tray.news.push(News::Message { len });
        }
    }
    UCS_OK
}

pub unsafe extern "C" fn on_lost(tray: *mut c_void, endpoint: ucp_ep_h, status: ucs_status_t) {
    // SAFETY: the handler was set with a tray.
    unsafe { (*tray.cast::<Tray>()).news.push(News::Lost(endpoint, status)) };
}

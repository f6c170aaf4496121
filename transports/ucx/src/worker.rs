//! The data path: a worker, or over TCP one for each direction, and one endpoint for each peer.

use crate::api::request;
use crate::callbacks::{self, CallbackEvent, CallbackQueue, MAX_MESSAGE};
use crate::context::{Context, memory_type};
use crate::mapping::Mapping;
use crate::sys::*;
use slab::Slab;
use std::ffi::c_void;
use std::{mem, ptr, slice};
use weft_core::{Memory, MemoryKind, Result, error};
use weft_loader::keeping_signals;
use weft_mux::{Buffer, Completion, Endpoint, PeerHandle, Region, SPARE_TAG, Start, Work};

/// The active message that carries all of ours.
const MESSAGE_ID: u32 = 0;
/// The low half of UCX's tag is ours, and the high half carries the stamp.
const TAG_MASK: u64 = u32::MAX as u64;
/// UCX parses an address without knowing its length, so it gets room to overshoot.
const ADDRESS_SLACK: usize = 4096;
/// One call to `progress` goes round at most this often, so that its caller gets the events.
const MAX_ROUNDS: usize = 8;
/// The receives that wait for tagged messages. They have the first request contexts, and tokens
/// follow.
const RECV_BUFFERS: usize = 8;

/// What carries a [`Work::Message`].
#[derive(Clone, Copy, PartialEq)]
pub enum Carrier {
    /// They stay eager whatever `RNDV_THRESH` is.
    ActiveMessages,
    /// They need no wire-up. See [`for_tcp`](crate::config::for_tcp).
    TaggedMessages,
}

pub struct UcxWorker {
    /// The one that peers send to. Null after a reset.
    worker: ucp_worker_h,
    /// Over TCP, the one that has the endpoints; otherwise null.
    ///
    /// A worker that both connects and accepts merges the two sockets to one peer. If either is
    /// reset meanwhile, UCX frees an endpoint that is in use, or a build with assertions aborts.
    outbound: ucp_worker_h,
    endpoints: Vec<ucp_ep_h>,
    /// The one among them that leads back to `worker`, from the first flush; otherwise null. A
    /// worker's address names only its network device, so the way there is through the NIC.
    loopback: ucp_ep_h,
    /// The byte into which flushes read. It is reached only through a pointer.
    flushed: Vec<u8>,
    mappings: Slab<Mapping>,
    queue: *mut CallbackQueue,
    carrier: Carrier,
    /// The receive buffers, end to end. UCX writes them, so they are reached only through pointers.
    recv_buffers: Vec<u8>,
    context: Context,
}

// SAFETY: the worker's mode lets any thread use it, one at a time, and the rest is ours alone.
unsafe impl Send for UcxWorker {}

#[inline]
fn endpoint(peer: PeerHandle) -> ucp_ep_h {
    ptr::with_exposed_provenance_mut(peer.0 as usize)
}

impl UcxWorker {
    pub fn open(context: Context, carrier: Carrier) -> Result<Self> {
        let mut this = Self {
            carrier,
            recv_buffers: match carrier {
                Carrier::ActiveMessages => Vec::new(),
                Carrier::TaggedMessages => vec![0; RECV_BUFFERS * MAX_MESSAGE],
            },
            worker: ptr::null_mut(),
            outbound: ptr::null_mut(),
            endpoints: Vec::new(),
            loopback: ptr::null_mut(),
            flushed: vec![0],
            mappings: Slab::new(),
            queue: CallbackQueue::new(context.ucp),
            context,
        };
        this.reopen().map(|()| this)
    }

    /// Creates the workers, if there are none.
    fn reopen(&mut self) -> Result<()> {
        if !self.worker.is_null() {
            return Ok(());
        }
        let ucp = self.context.ucp;
        let handler = ucp_am_handler_param_t {
            field_mask: (UCP_AM_HANDLER_PARAM_FIELD_ID
                | UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                | UCP_AM_HANDLER_PARAM_FIELD_CB
                | UCP_AM_HANDLER_PARAM_FIELD_ARG)
                .into(),
            id: MESSAGE_ID,
            flags: UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(callbacks::on_message),
            arg: self.queue.cast(),
        };
        // SAFETY: all zeros are valid parameters, and the callback queue outlives the worker.
        keeping_signals(|| unsafe {
            let params = ucp_worker_params_t {
                field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(),
                thread_mode: UCS_THREAD_MODE_SERIALIZED,
                ..mem::zeroed()
            };
            let created = (ucp.ucp_worker_create)(self.context.raw, &params, &mut self.worker);
            ucp.check("ucp_worker_create", created)?;
            match self.carrier {
                Carrier::ActiveMessages => {
                    let set = (ucp.ucp_worker_set_am_recv_handler)(self.worker, &handler);
                    ucp.check("ucp_worker_set_am_recv_handler", set)
                }
                Carrier::TaggedMessages => {
                    let created =
                        (ucp.ucp_worker_create)(self.context.raw, &params, &mut self.outbound);
                    ucp.check("ucp_worker_create", created)
                }
            }
        })
        .inspect_err(|_| self.reset())?;
        let mut recv_buffers = 0..self.recv_buffers.len() / MAX_MESSAGE;
        recv_buffers
            .try_for_each(|recv_buffer| self.post_receive(recv_buffer))
            .inspect_err(|_| self.reset())
    }

    #[inline]
    fn workers(&self) -> impl Iterator<Item = ucp_worker_h> + use<> {
        [self.outbound, self.worker].into_iter().filter(|worker| !worker.is_null())
    }

    #[inline]
    fn recv_buffer(&mut self, recv_buffer: usize) -> *mut u8 {
        self.recv_buffers.as_mut_ptr().wrapping_add(recv_buffer * MAX_MESSAGE)
    }

    #[inline]
    fn post_receive(&mut self, recv_buffer: usize) -> Result<()> {
        let (address, kind) = (self.recv_buffer(recv_buffer), MemoryKind::Host);
        // SAFETY: the receive buffer and its request context are unused, and outlive the worker.
        unsafe {
            self.post(recv_buffer, Work::Receive(SPARE_TAG), (address, MAX_MESSAGE), kind, None)
        }
        .map(drop)
    }

    /// # Safety
    /// The `len` bytes at `start` must stay valid and the request context unused until the work
    /// ends, and `work` must name no peer that is lost.
    #[inline]
    unsafe fn post(
        &mut self,
        request_id: usize,
        work: Work,
        (start, len): (*mut u8, usize),
        kind: MemoryKind,
        mapping: Option<ucp_mem_h>,
    ) -> Result<Start> {
        let (ucp, start) = (&self.context.ucp, start.cast());
        // SAFETY: the buffer, the request context and the endpoint outlast the request.
        unsafe {
            match work {
                Work::Message(peer) => {
                    self.issue("ucp_am_send_nbx", request_id, kind, mapping, |param| {
                        param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
                        param.flags = UCP_AM_SEND_FLAG_EAGER;
                        (ucp.ucp_am_send_nbx)(
                            endpoint(peer),
                            MESSAGE_ID,
                            ptr::null(),
                            0,
                            start,
                            len,
                            param,
                        )
                    })
                }
                Work::Send { peer, tag, stamp } => {
                    self.issue("ucp_tag_send_nbx", request_id, kind, mapping, |param| {
                        let tag = u64::from(stamp) << 32 | u64::from(tag);
                        (ucp.ucp_tag_send_nbx)(endpoint(peer), start, len, tag, param)
                    })
                }
                Work::Receive(tag) => {
                    self.issue("ucp_tag_recv_nbx", request_id, kind, mapping, |param| {
                        param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
                        param.cb.recv = Some(callbacks::on_received);
                        (ucp.ucp_tag_recv_nbx)(self.worker, start, len, tag.into(), TAG_MASK, param)
                    })
                }
                _ => Err(error!(Internal, "UCX was asked for {work:?}")),
            }
        }
    }

    /// Has the NIC read the first byte of `buffer`, as it would for a peer.
    ///
    /// # Safety
    /// The buffer must stay mapped and the request context unused until the read ends.
    unsafe fn read_back(&mut self, request_id: usize, buffer: Buffer) -> Result<Start> {
        if self.loopback.is_null() {
            let own = self.address()?;
            self.loopback = endpoint(self.connect(&own)?);
        }
        let (room, address) = (self.flushed.as_mut_ptr().cast(), buffer.address.addr() as u64);
        // SAFETY: `read_back` requires the buffer to stay mapped and the request context unused.
        // The endpoint is open, and its keys are forgotten with it. Nothing reads the room, so
        // flushes may share it.
        unsafe {
            let key = self.mappings[buffer.region.0].key(&self.context, self.loopback)?;
            self.issue("ucp_get_nbx", request_id, MemoryKind::Host, None, |param| {
                (self.context.ucp.ucp_get_nbx)(self.loopback, room, 1, address, key, param)
            })
        }
    }

    /// Follows the closing of the loopback endpoint, while its worker still exists.
    fn forget_loopback(&mut self) {
        self.loopback = ptr::null_mut();
        for (_, mapping) in self.mappings.iter_mut() {
            // SAFETY: closing the endpoint has ended its reads.
            unsafe { mapping.forget_key(&self.context) };
        }
    }

    /// Runs `start`, which makes the `_nbx` call of this name, so that its end reaches
    /// `request_id`.
    ///
    /// # Safety
    /// The request context must stay unused until the request ends.
    #[inline]
    unsafe fn issue(
        &self,
        call: &str,
        request_id: usize,
        kind: MemoryKind,
        mapping: Option<ucp_mem_h>,
        start: impl FnOnce(&mut ucp_request_param_t) -> *mut c_void,
    ) -> Result<Start> {
        // SAFETY: all zeros are valid parameters, and the request context outlasts the request.
        unsafe {
            let context = CallbackQueue::request_context(self.queue, request_id);
            let mut param = ucp_request_param_t {
                op_attr_mask: UCP_OP_ATTR_FIELD_CALLBACK
                    | UCP_OP_ATTR_FIELD_USER_DATA
                    | UCP_OP_ATTR_FIELD_MEMORY_TYPE
                    | if mapping.is_some() { UCP_OP_ATTR_FIELD_MEMH } else { 0 },
                user_data: context.cast(),
                memory_type: memory_type(kind),
                memh: mapping.unwrap_or(ptr::null_mut()),
                ..mem::zeroed()
            };
            param.cb.send = Some(callbacks::on_sent);
            // A callback that runs at once clears this.
            (*context).request = context.cast();
            let started = request(start(&mut param));
            if !(*context).request.is_null() {
                (*context).request = started.unwrap_or(ptr::null_mut());
            }
            started.map_or_else(
                |status| self.context.ucp.check(call, status).map(|()| Start::Done),
                |_| Ok(Start::Pending),
            )
        }
    }

    fn cancel_request(&mut self, request_id: usize) {
        // SAFETY: a request context's request is pending, or else null.
        unsafe {
            let request = (*CallbackQueue::request_context(self.queue, request_id)).request;
            if !request.is_null() {
                (self.context.ucp.ucp_request_cancel)(self.worker, request);
            }
        }
    }

    /// Closes an endpoint that has failed, or whose worker is about to go. It is no way to abort a
    /// live one: over TCP, UCX keeps reading the connection of an endpoint that was closed.
    fn close(&mut self, endpoint: ucp_ep_h) -> bool {
        let Some(position) = self.endpoints.iter().position(|&open| open == endpoint) else {
            return false;
        };
        // SAFETY: all zeros are valid parameters, and the endpoint is open and is forgotten now.
        let closing = unsafe {
            let (op_attr_mask, flags) = (UCP_OP_ATTR_FIELD_FLAGS, UCP_EP_CLOSE_FLAG_FORCE);
            let param = ucp_request_param_t { op_attr_mask, flags, ..mem::zeroed() };
            (self.context.ucp.ucp_ep_close_nbx)(self.endpoints.swap_remove(position), &param)
        };
        if let Ok(closing) = request(closing) {
            // SAFETY: a request may be freed before it ends, and then goes by itself.
            unsafe { (self.context.ucp.ucp_request_free)(closing) };
        }
        true
    }

    fn queue(&mut self) -> &mut CallbackQueue {
        // SAFETY: it is ours, and this borrow of `self` keeps UCX from being called.
        unsafe { &mut *self.queue }
    }

    fn report(&mut self, sink: &mut impl FnMut(Completion<'_>)) -> Result<()> {
        let (mut next, mut read, mut outcome) = (0, 0, Ok(()));
        // Closing an endpoint adds events, and so may posting a receive buffer.
        while let Some(&event) = self.queue().events.get(next) {
            next += 1;
            let ucp = &self.context.ucp;
            match event {
                CallbackEvent::Message { len } => {
                    sink(Completion::Message(&self.queue().message_bytes[read..read + len]));
                    read += len;
                }
                // After a failure `len` is 0, and the link that has lost a message fails later.
                CallbackEvent::Ended { request_id: recv_buffer @ ..RECV_BUFFERS, len, .. } => {
                    let (start, len) = (self.recv_buffer(recv_buffer), len.min(MAX_MESSAGE));
                    // SAFETY: UCX has given this receive buffer back.
                    sink(Completion::Message(unsafe { slice::from_raw_parts(start, len) }));
                    outcome = outcome.and(self.post_receive(recv_buffer));
                }
                CallbackEvent::Ended { request_id, status, len, tag } => {
                    let token = request_id - RECV_BUFFERS;
                    sink(match status {
                        UCS_OK => Completion::Done { token, len, stamp: (tag >> 32) as u32 },
                        UCS_ERR_CANCELED => Completion::Cancelled(token),
                        _ => Completion::Failed(token, ucp.error("a transfer failed", status)),
                    });
                }
                CallbackEvent::Lost(endpoint, status) => {
                    let error = ucp.error("UCX lost the peer", status);
                    if self.close(endpoint) {
                        sink(Completion::Lost(PeerHandle(endpoint.addr() as u64), error));
                    }
                    if endpoint == self.loopback {
                        self.forget_loopback();
                    }
                }
            }
        }
        self.queue().events.clear();
        self.queue().message_bytes.clear();
        outcome
    }
}

// SAFETY: UCX is done with a buffer when its request ends, and destroying a worker destroys the
// interfaces through which any transfer runs. No peer is given a key to write with.
unsafe impl Endpoint for UcxWorker {
    fn address(&mut self) -> Result<Vec<u8>> {
        self.reopen()?;
        let ucp = &self.context.ucp;
        // SAFETY: all zeros are valid attributes, and the address is copied before its release.
        unsafe {
            let mut attributes = ucp_worker_attr_t {
                field_mask: (UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS)
                    .into(),
                // NCCL has its own shared memory, and asks us for the network.
                address_flags: UCP_WORKER_ADDRESS_FLAG_NET_ONLY,
                ..mem::zeroed()
            };
            ucp.check("ucp_worker_query", (ucp.ucp_worker_query)(self.worker, &mut attributes))?;
            let ucp_worker_attr_t { address, address_length, .. } = attributes;
            let bytes = std::slice::from_raw_parts(address.cast(), address_length).to_vec();
            (ucp.ucp_worker_release_address)(self.worker, address);
            Ok(bytes)
        }
    }

    fn connect(&mut self, address: &[u8]) -> Result<PeerHandle> {
        self.reopen()?;
        let padded = [address, &[0; ADDRESS_SLACK]].concat();
        let (ucp, mut endpoint) = (&self.context.ucp, ptr::null_mut());
        // SAFETY: all zeros are valid parameters, the address is a peer's worker's, and the
        // callback queue outlives the endpoint.
        let status = unsafe {
            let params = ucp_ep_params_t {
                field_mask: (UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                    | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                    | UCP_EP_PARAM_FIELD_ERR_HANDLER)
                    .into(),
                address: padded.as_ptr().cast(),
                err_mode: UCP_ERR_HANDLING_MODE_PEER,
                err_handler: ucp_err_handler_t {
                    cb: Some(callbacks::on_lost),
                    arg: self.queue.cast(),
                },
                ..mem::zeroed()
            };
            let worker = if self.outbound.is_null() { self.worker } else { self.outbound };
            (ucp.ucp_ep_create)(worker, &params, &mut endpoint)
        };
        ucp.check("ucp_ep_create", status)?;
        self.endpoints.push(endpoint);
        Ok(PeerHandle(endpoint.expose_provenance() as u64))
    }

    unsafe fn register(&mut self, memory: Memory<'_>) -> Result<Region> {
        // SAFETY: `register` requires the memory to stay mapped until `deregister` or `drop` unmaps
        // it.
        Ok(Region(self.mappings.insert(unsafe { Mapping::new(&self.context, memory) }?)))
    }

    fn deregister(&mut self, region: Region) {
        if let Some(mut mapping) = self.mappings.try_remove(region.0) {
            // SAFETY: no work is pending on it.
            unsafe { mapping.unmap(&self.context) };
        }
    }

    #[inline]
    fn receive_depth(&self) -> usize {
        usize::MAX
    }

    #[inline]
    unsafe fn start(&mut self, token: usize, work: Work, buffer: Buffer) -> Result<Start> {
        let (work, mapping) = match work {
            Work::Message(peer) if self.carrier == Carrier::TaggedMessages => {
                (Work::Send { peer, tag: SPARE_TAG, stamp: 0 }, None)
            }
            Work::Message(_) => (work, None),
            // SAFETY: the shared endpoint keeps the buffer mapped and the token unused until the
            // work ends.
            Work::Flush => return unsafe { self.read_back(RECV_BUFFERS + token, buffer) },
            _ => (work, Some(self.mappings[buffer.region.0].handle)),
        };
        let bytes = (buffer.address, buffer.len);
        // SAFETY: the shared endpoint keeps the buffer valid and the token unused until the work
        // ends, and names only peers that are not lost.
        unsafe { self.post(RECV_BUFFERS + token, work, bytes, buffer.kind, mapping) }
    }

    fn cancel(&mut self, token: usize) {
        self.cancel_request(RECV_BUFFERS + token);
    }

    #[inline]
    fn progress(&mut self, sink: &mut impl FnMut(Completion<'_>)) -> Result<()> {
        for _ in 0..MAX_ROUNDS {
            // SAFETY: the worker exists, and the callback queue is not borrowed.
            let advance = |worker| unsafe { (self.context.ucp.ucp_worker_progress)(worker) };
            let events: u32 = self.workers().map(advance).sum();
            if events == 0 || !self.queue().events.is_empty() {
                break;
            }
        }
        self.report(sink)
    }

    fn reset(&mut self) {
        if self.worker.is_null() {
            return;
        }
        // UCX complains of requests and endpoints that are left when its worker goes.
        (0..self.queue().request_contexts()).for_each(|request_id| self.cancel_request(request_id));
        while let Some(&endpoint) = self.endpoints.last() {
            self.close(endpoint);
        }
        // SAFETY: the workers exist, and are forgotten now with whatever requests they still hold.
        unsafe {
            for worker in self.workers() {
                (0..MAX_ROUNDS).for_each(|_| _ = (self.context.ucp.ucp_worker_progress)(worker));
                self.forget_loopback();
                (self.context.ucp.ucp_worker_destroy)(worker);
            }
            (self.worker, self.outbound) = (ptr::null_mut(), ptr::null_mut());
            for request_id in 0..self.queue().request_contexts() {
                (*CallbackQueue::request_context(self.queue, request_id)).request = ptr::null_mut();
            }
        }
        self.queue().events.clear();
        self.queue().message_bytes.clear();
    }
}

impl Drop for UcxWorker {
    fn drop(&mut self) {
        self.reset();
        // SAFETY: with the worker gone, nothing uses the mappings or the callback queue, which is a
        // box.
        unsafe {
            self.mappings.iter_mut().for_each(|(_, mapping)| mapping.unmap(&self.context));
            drop(Box::from_raw(self.queue));
        }
    }
}

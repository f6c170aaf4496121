//! The data path: the shared endpoint's operations, as libfabric calls.

use crate::api::call;
use crate::domain::Domain;
use crate::rdm::{Failure, RdmEndpoint, Setting};
use crate::sys::*;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use weft_core::fabric::Target;
use weft_core::{Memory, Result, error};
use weft_mux::{Buffer, Completion, Endpoint, PeerHandle, Region, Start, Work};

/// `FI_ADDR_UNSPEC`.
const ANYONE: fi_addr_t = fi_addr_t::MAX;
/// The most receives that wait for messages. The provider buffers what finds none.
const MAX_RECV_BUFFERS: usize = 64;
const CONTEXTS_PER_BLOCK: usize = 256;
const BATCH: usize = 16;
/// The room after the receive buffers into which flushes read.
const FLUSH_BYTES: usize = 64;

/// What an operation lends the provider, and gets back with its completion.
#[repr(C)]
struct Context {
    scratch: MaybeUninit<fi_context2>,
    /// A receive buffer's index, or the number of receive buffers plus a token.
    number: usize,
}

/// Memory that the provider reads and writes between our calls, and that therefore never moves.
struct StableSlice<T>(*mut [T]);

// SAFETY: it owns the memory.
unsafe impl<T> Send for StableSlice<T> {}

impl<T> StableSlice<T> {
    fn new(items: impl Iterator<Item = T>) -> Self {
        Self(Box::into_raw(items.collect()))
    }

    #[inline]
    fn at(&self, index: usize) -> *mut T {
        self.0.cast::<T>().wrapping_add(index)
    }
}

impl<T> Drop for StableSlice<T> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and the endpoint is closed by now.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

pub struct LibfabricEndpoint {
    // Each field goes before those that it uses.
    endpoint: Option<RdmEndpoint>,
    domain: Domain,
    contexts: Vec<StableSlice<Context>>,
    /// The buffers that receive messages, end to end, and then [`FLUSH_BYTES`].
    recv_memory: StableSlice<u8>,
    recv_region: Option<Region>,
    recv_buffers: usize,
    recv_len: usize,
    /// The receive buffers that the provider does not hold.
    unposted: Vec<usize>,
    /// The tokens whose cancellation the provider had no room for.
    uncancelled: Vec<usize>,
    settings: Vec<Setting>,
    inject_size: usize,
    receive_depth: usize,
    has_wide_signals: bool,
    /// The endpoint's name for itself, from its first flush.
    loopback: Option<PeerHandle>,
}

impl LibfabricEndpoint {
    pub fn open(domain: Domain, settings: &[Setting], longest_message: usize) -> Result<Self> {
        let (_, receives) = domain.offer.depths();
        let recv_buffers = (receives / 4).clamp(1, MAX_RECV_BUFFERS);
        let recv_len = longest_message.next_multiple_of(64);
        let mut this = Self {
            endpoint: None,
            contexts: Vec::new(),
            recv_memory: StableSlice::new(std::iter::repeat_n(
                0,
                recv_buffers * recv_len + FLUSH_BYTES,
            )),
            recv_region: None,
            recv_buffers,
            recv_len,
            unposted: Vec::new(),
            uncancelled: Vec::new(),
            settings: settings.to_vec(),
            inject_size: domain.offer.inject_size(),
            receive_depth: receives.saturating_sub(recv_buffers),
            has_wide_signals: domain.offer.has_wide_signals(),
            loopback: None,
            domain,
        };
        this.reopen().map(|()| this)
    }

    /// Opens the endpoint, if it is closed.
    fn reopen(&mut self) -> Result<()> {
        if self.endpoint.is_some() {
            return Ok(());
        }
        // SAFETY: `self.domain` is declared after `self.endpoint`, and so outlives it.
        let endpoint = unsafe { RdmEndpoint::open(&mut self.domain) }?;
        for &setting in &self.settings {
            self.domain.offer.api.check("fi_setopt", endpoint.set(setting))?;
        }
        endpoint.enable()?;
        let bound = self.domain.bind(&endpoint.object).and_then(|()| {
            if self.recv_region.is_none() {
                let recv_memory = Memory::host(self.recv_memory.at(0), self.recv_memory.0.len());
                // SAFETY: `self.recv_memory` is declared after `self.domain`, and so outlives the
                // registration.
                self.recv_region =
                    Some(unsafe { self.domain.register(recv_memory, Some(&endpoint.object)) }?);
            }
            Ok(())
        });
        (self.endpoint, self.unposted) = (Some(endpoint), (0..self.recv_buffers).collect());
        bound.and_then(|()| self.post_receives()).inspect_err(|_| self.reset())
    }

    #[inline]
    fn endpoint(&self) -> Result<&RdmEndpoint> {
        self.endpoint.as_ref().ok_or_else(|| error!(System, "the endpoint is closed"))
    }

    #[inline]
    fn context(&mut self, number: usize) -> *mut c_void {
        while number >= self.contexts.len() * CONTEXTS_PER_BLOCK {
            let numbers = (self.contexts.len() * CONTEXTS_PER_BLOCK..).take(CONTEXTS_PER_BLOCK);
            let context = |number| Context { scratch: MaybeUninit::zeroed(), number };
            self.contexts.push(StableSlice::new(numbers.map(context)));
        }
        self.contexts[number / CONTEXTS_PER_BLOCK].at(number % CONTEXTS_PER_BLOCK).cast()
    }

    #[inline]
    fn outcome(&self, call: &str, status: isize, started: Start) -> Result<Start> {
        match -status as c_int {
            0 => Ok(started),
            libc::EAGAIN => Ok(Start::Busy),
            code => Err(self.domain.offer.api.error(call, code)),
        }
    }

    /// Has the NIC read `buffer`, as it would for a peer.
    ///
    /// EFA would take a short cut through shared memory, but not once CUDA calls are forbidden.
    ///
    /// # Safety
    /// The buffer must stay registered and the context unused until the read ends.
    unsafe fn read_back(&mut self, buffer: Buffer, context: *mut c_void) -> Result<isize> {
        let endpoint = self.endpoint()?;
        let ep = endpoint.object.raw();
        let loopback = self.loopback.map_or_else(|| endpoint.connect(&endpoint.address()?), Ok)?;
        let PeerHandle(own) = *self.loopback.insert(loopback);
        let Target { address, key } = self.domain.target(buffer);
        let desc = self.recv_region.map_or(ptr::null_mut(), |it| self.domain.descriptor(it));
        let (room, len) =
            (self.recv_memory.at(self.recv_buffers * self.recv_len), buffer.len.min(FLUSH_BYTES));
        // SAFETY: `read_back` requires the buffer to stay registered and the context unused.
        // Nothing reads the room, so flushes may share it.
        Ok(unsafe { call!(ep, rma.read(ep, room.cast(), len, desc, own, address, key, context)) })
    }

    #[inline]
    fn post_receives(&mut self) -> Result<()> {
        while let Some((&index, region)) = self.unposted.last().zip(self.recv_region) {
            let (context, ep) = (self.context(index), self.endpoint()?.object.raw());
            let (len, desc) = (self.recv_len, self.domain.descriptor(region));
            let start = self.recv_memory.at(index * len).cast();
            // SAFETY: nothing else uses the receive buffer or its context until this completes.
            let status = unsafe { call!(ep, msg.recv(ep, start, len, desc, ANYONE, context)) };
            if self.outcome("fi_recv", status, Start::Pending)? == Start::Busy {
                break;
            }
            self.unposted.pop();
        }
        Ok(())
    }
}

/// # Safety
/// `context` must be null, or come from [`LibfabricEndpoint::context`].
#[inline]
unsafe fn number_of(context: *mut c_void) -> Option<usize> {
    // SAFETY: it points to one of our contexts, which never move. The provider touches only the
    // scratch space.
    (!context.is_null()).then(|| unsafe { (*context.cast::<Context>()).number })
}

// SAFETY: libfabric is done with a buffer at its completion, and closing an endpoint discards all
// of its operations and connections.
unsafe impl Endpoint for LibfabricEndpoint {
    fn address(&mut self) -> Result<Vec<u8>> {
        self.reopen()?;
        self.endpoint()?.address()
    }

    fn connect(&mut self, address: &[u8]) -> Result<PeerHandle> {
        self.endpoint()?.connect(address)
    }

    unsafe fn register(&mut self, memory: Memory<'_>) -> Result<Region> {
        // A device that has lost its address cannot reopen, and must not fail the registration.
        let _ = self.reopen();
        let endpoint = self.endpoint.as_ref().map(|endpoint| &endpoint.object);
        // SAFETY: the memory stays mapped until it is deregistered or the domain is dropped.
        unsafe { self.domain.register(memory, endpoint) }
    }

    fn deregister(&mut self, region: Region) {
        self.domain.deregister(region);
    }

    #[inline]
    fn target(&self, buffer: Buffer) -> Target {
        self.domain.target(buffer)
    }

    #[inline]
    fn receive_depth(&self) -> usize {
        self.receive_depth
    }

    #[inline]
    unsafe fn start(&mut self, token: usize, work: Work, buffer: Buffer) -> Result<Start> {
        let (context, ep) =
            (self.context(self.recv_buffers + token), self.endpoint()?.object.raw());
        let (start, len) = (buffer.address.cast::<c_void>(), buffer.len);
        let mut desc = self.domain.descriptor(buffer.region);
        // SAFETY: the caller keeps the buffer valid and the token's context unused, and the
        // provider copies the descriptions of a write before it returns.
        let (call, status) = unsafe {
            match work {
                Work::Message(PeerHandle(to)) if len <= self.inject_size => {
                    let status = call!(ep, msg.inject(ep, start, len, to));
                    return self.outcome("fi_inject", status, Start::Done);
                }
                Work::Message(PeerHandle(to)) => {
                    ("fi_send", call!(ep, msg.send(ep, start, len, desc, to, context)))
                }
                Work::Send { peer: PeerHandle(to), tag, stamp } => {
                    let (tag, data) = (tag.into(), stamp.into());
                    let status =
                        call!(ep, tagged.senddata(ep, start, len, desc, data, to, tag, context));
                    ("fi_tsenddata", status)
                }
                Work::Receive(tag) => {
                    let tag = tag.into();
                    (
                        "fi_trecv",
                        call!(ep, tagged.recv(ep, start, len, desc, ANYONE, tag, 0, context)),
                    )
                }
                Work::Flush => ("fi_read", self.read_back(buffer, context)?),
                Work::Write(PeerHandle(addr), target)
                | Work::SignalledWrite(PeerHandle(addr), target, _) => {
                    let (signalled, data) = match work {
                        Work::SignalledWrite(.., signal) => {
                            let high = if self.has_wide_signals { len as u64 } else { 0 };
                            (FI_REMOTE_CQ_DATA, high << 32 | u64::from(signal))
                        }
                        _ => (0, 0),
                    };
                    let write = fi_msg_rma {
                        msg_iov: &iovec { iov_base: start, iov_len: len },
                        desc: &mut desc,
                        iov_count: 1,
                        addr,
                        rma_iov: &fi_rma_iov { addr: target.address, len, key: target.key },
                        rma_iov_count: 1,
                        context,
                        data,
                    };
                    let flags = (FI_COMPLETION | FI_DELIVERY_COMPLETE | signalled).into();
                    ("fi_writemsg", call!(ep, rma.writemsg(ep, &write, flags)))
                }
            }
        };
        self.outcome(call, status, Start::Pending)
    }

    fn cancel(&mut self, token: usize) {
        let context = self.context(self.recv_buffers + token);
        if let Some(RdmEndpoint { object, .. }) = &self.endpoint {
            // SAFETY: the context is a pending receive's. If it has matched, nothing happens.
            let status: isize = unsafe { call!(object.raw(), ops.cancel(object.fid(), context)) };
            if status == -libc::EAGAIN as isize {
                self.uncancelled.push(token);
            }
        }
    }

    #[inline]
    fn progress(&mut self, sink: &mut impl FnMut(Completion<'_>)) -> Result<()> {
        if !self.uncancelled.is_empty() {
            std::mem::take(&mut self.uncancelled).into_iter().for_each(|token| self.cancel(token));
        }
        let Some(endpoint) = &self.endpoint else { return Ok(()) };
        let mut room = [const { MaybeUninit::uninit() }; BATCH];
        // A failure hides the completions behind it, and cancelling a receive makes one.
        loop {
            let (entries, failure) = endpoint.poll(&mut room)?;
            for &fi_cq_data_entry { op_context, flags, len, data, .. } in entries {
                if flags & u64::from(FI_REMOTE_WRITE) != 0 {
                    let len = if self.has_wide_signals { (data >> 32) as usize } else { len };
                    sink(Completion::Signal { signal: data as u32, len });
                    continue;
                }
                // SAFETY: every context that the provider holds is ours.
                let Some(number) = (unsafe { number_of(op_context) }) else { continue };
                if let Some(token) = number.checked_sub(self.recv_buffers) {
                    // The token is free for other work now, which must not be cancelled.
                    self.uncancelled.retain(|&other| other != token);
                    sink(Completion::Done { token, len, stamp: data as u32 });
                } else {
                    let (start, len) =
                        (self.recv_memory.at(number * self.recv_len), len.min(self.recv_len));
                    // SAFETY: the provider has given this receive buffer back.
                    sink(Completion::Message(unsafe { &*ptr::slice_from_raw_parts(start, len) }));
                    self.unposted.push(number);
                }
            }
            match failure {
                // SAFETY: every context that the provider holds is ours.
                Some(Failure { context, error }) => match unsafe { number_of(context) } {
                    // The link that has lost a message falls silent, and fails then.
                    None => {}
                    Some(number) if number < self.recv_buffers => self.unposted.push(number),
                    Some(number) => {
                        let token = number - self.recv_buffers;
                        self.uncancelled.retain(|&other| other != token);
                        sink(error.map_or(Completion::Cancelled(token), |it| {
                            Completion::Failed(token, it)
                        }));
                    }
                },
                None if entries.len() == BATCH => {}
                None => return self.post_receives(),
            }
        }
    }

    fn reset(&mut self) {
        if let Some(endpoint) = self.endpoint.take() {
            self.domain.close(endpoint);
        }
        self.loopback = None;
        self.unposted.clear();
        self.uncancelled.clear();
    }
}

impl Drop for LibfabricEndpoint {
    fn drop(&mut self) {
        self.reset();
    }
}

//! Completion queues and reliable queue pairs. Each keeps alive what the device needs for it.

use crate::api::{Zeroed, created, succeeded};
use crate::ece::Ece;
use crate::memlock;
use crate::nic::Nic;
use crate::port::Port;
use crate::sys::*;
use std::cell::Cell;
use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use weft_core::{Context, Error, Result, error};

/// A receiver that has run out of receives asks for a pause of 0.06 ms.
const NOT_READY_PAUSE: u8 = 5;
/// A receiver that is merely late is waited for without end.
const NOT_READY_FOREVER: u8 = 7;

/// How long the drop of a queue pair that has been reset waits for it to be destroyed.
const DESTROY_PATIENCE: Duration = Duration::from_millis(50);

pub struct CompletionQueue {
    queue: NonNull<ibv_cq>,
    poll: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    nic: Arc<Nic>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for CompletionQueue {}
// SAFETY: libibverbs locks a completion queue while it polls it.
unsafe impl Sync for CompletionQueue {}

fn missing_operation() -> Error {
    error!(System, "its provider lacks the calls that post and poll")
}

impl CompletionQueue {
    pub fn new(nic: &Arc<Nic>, entries: u32) -> Result<Arc<Self>> {
        let (poll, none) =
            (nic.operations().poll_cq.ok_or_else(missing_operation)?, ptr::null_mut());
        // SAFETY: the context is open.
        let queue =
            created(unsafe { (nic.api.create_cq)(nic.context(), entries as _, none, none, 0) });
        let queue = queue.map_err(|cause| {
            memlock::explain(format!("cannot create a completion queue on {}", nic.name), cause)
        })?;
        Ok(Arc::new(Self { queue, poll, nic: Arc::clone(nic) }))
    }

    /// The oldest completions, as many as fit `space`.
    #[inline]
    pub fn poll<'a>(&self, space: &'a mut [MaybeUninit<ibv_wc>]) -> Result<&'a [ibv_wc]> {
        let first = space.as_mut_ptr().cast();
        // SAFETY: the call fills as many entries as it returns, and no more than `space` holds.
        unsafe {
            match (self.poll)(self.queue.as_ptr(), space.len() as c_int, first) {
                ..0 => Err(self.failure()),
                count => Ok(std::slice::from_raw_parts(first, count as usize)),
            }
        }
    }

    #[cold]
    fn failure(&self) -> Error {
        error!(System, "cannot poll a completion queue of {}; see `dmesg`", self.nic.name)
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold it, so they are gone.
        unsafe { (self.nic.api.destroy_cq)(self.queue.as_ptr()) };
    }
}

/// The size of a queue pair, and what its peer may do through it.
#[derive(Clone, Copy, Default)]
pub struct Shape {
    pub sends: u32,
    pub receives: u32,
    pub inline: usize,
    pub access: u32,
}

/// The other end of a queue pair, and the way there.
pub struct Destination {
    pub route: ibv_ah_attr,
    pub mtu: ibv_mtu,
    pub number: u32,
    /// The sequence numbers of our first packet and of theirs.
    pub first_packets: (u32, u32),
    /// What they offered, or agreed to.
    pub ece: Option<Ece>,
}

/// Dropping it ends all that the device does for it.
pub struct QueuePair {
    pair: NonNull<ibv_qp>,
    post_send: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
    post_recv: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
    pub completions: Arc<CompletionQueue>,
    /// The bytes that a request can carry. Some providers silently grant less than was asked for.
    pub inline: usize,
    ece: Cell<Option<Ece>>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// A queue pair that takes receives, and has no peer yet.
    pub fn new(port: &Port, completions: &Arc<CompletionQueue>, shape: Shape) -> Result<Self> {
        let operations = port.nic.operations();
        let posts = operations.post_send.zip(operations.post_recv);
        let (post_send, post_recv) = posts.ok_or_else(missing_operation)?;
        let pkey_index = port.partition.index().context(|| format!("cannot use {port}"))?;
        let queue = completions.queue.as_ptr();
        let mut wanted = ibv_qp_init_attr {
            send_cq: queue,
            recv_cq: queue,
            qp_type: IBV_QPT_RC,
            // Some providers refuse an empty queue.
            cap: ibv_qp_cap {
                max_send_wr: shape.sends.max(1),
                max_recv_wr: shape.receives.max(1),
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: shape.inline as u32,
            },
            ..Zeroed::zeroed()
        };
        // SAFETY: the domain and the completion queue belong to one open device.
        let pair = created(unsafe { (port.nic.api.create_qp)(port.nic.pd(), &mut wanted) });
        let pair = pair.map_err(|cause| match cause.raw_os_error() {
            Some(libc::EOPNOTSUPP) => error!(System, "it has no reliable connections"),
            _ => memlock::explain(format!("cannot create a queue pair on {port}"), cause),
        })?;
        let inline = shape.inline.min(wanted.cap.max_inline_data as usize);
        let pair = Self {
            pair,
            post_send,
            post_recv,
            completions: Arc::clone(completions),
            inline,
            ece: Cell::new(None),
        };

        let initial = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            pkey_index,
            port_num: port.number,
            qp_access_flags: shape.access,
            ..Zeroed::zeroed()
        };
        pair.modify(initial, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS).context(
            || format!("cannot put a queue pair on {port} with NCCL_IB_PKEY={pkey_index}"),
        )?;
        if port.settings.ece.0 != Some(false) {
            // SAFETY: the pair exists.
            let ece = unsafe { Ece::query(port.nic.api, pair.pair.as_ptr()) };
            pair.ece.set(ece.context(|| format!("cannot query a queue pair on {port}"))?);
        }
        Ok(pair)
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the pair exists, and its number never changes.
        unsafe { (*self.pair.as_ptr()).qp_num }
    }

    /// The options that it can offer or, once it is connected, those that it has agreed to.
    pub fn ece(&self) -> Option<Ece> {
        self.ece.get()
    }

    /// On RoCE this waits for the kernel to resolve the peer's address, for up to a second.
    pub fn connect(&self, port: &Port, to: &Destination) -> io::Result<()> {
        let (api, own) = (port.nic.api, self.ece.take());
        let uses_ece = match own.zip(to.ece).filter(|(own, theirs)| own.vendor == theirs.vendor) {
            // SAFETY: the pair exists.
            Some((_, theirs)) => unsafe { theirs.set(api, self.pair.as_ptr()) }?,
            None => false,
        };
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: to.route,
            path_mtu: to.mtu,
            dest_qp_num: to.number,
            sq_psn: to.first_packets.0,
            rq_psn: to.first_packets.1,
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            min_rnr_timer: NOT_READY_PAUSE,
            rnr_retry: NOT_READY_FOREVER,
            timeout: port.settings.timeout_exponent(),
            retry_cnt: port.settings.retry_count(),
            ..Zeroed::zeroed()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let receiving = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        self.modify(attributes, path | receiving)?;
        let retrying = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        let sending = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
        self.modify(ibv_qp_attr { qp_state: IBV_QPS_RTS, ..attributes }, retrying | sending)?;
        if uses_ece {
            // SAFETY: the pair exists.
            self.ece.set(unsafe { Ece::query(api, self.pair.as_ptr()) }?);
        }
        Ok(())
    }

    fn modify(&self, mut attributes: ibv_qp_attr, fields: u32) -> io::Result<()> {
        let modify = self.completions.nic.api.modify_qp;
        // SAFETY: the pair exists, and the attributes hold no pointer.
        succeeded(unsafe { modify(self.pair.as_ptr(), &mut attributes, IBV_QP_STATE | fields) })
    }

    /// # Safety
    /// `first` must start a valid chain. The memory that it names must stay registered until it
    /// completes or the pair is dropped.
    #[inline]
    pub unsafe fn send(&self, first: *mut ibv_send_wr) -> Result<()> {
        let mut rejected = MaybeUninit::uninit();
        // SAFETY: the pair exists, and `send` requires a valid chain over registered memory.
        self.posted(unsafe { (self.post_send)(self.pair.as_ptr(), first, rejected.as_mut_ptr()) })
    }

    /// # Safety
    /// As for [`send`](Self::send).
    #[inline]
    pub unsafe fn receive(&self, first: *mut ibv_recv_wr) -> Result<()> {
        let mut rejected = MaybeUninit::uninit();
        // SAFETY: the pair exists, and `receive` requires a valid chain over registered memory.
        self.posted(unsafe { (self.post_recv)(self.pair.as_ptr(), first, rejected.as_mut_ptr()) })
    }

    #[inline]
    fn posted(&self, status: c_int) -> Result<()> {
        if status == 0 { Ok(()) } else { self.rejection(status) }
    }

    #[cold]
    fn rejection(&self, status: c_int) -> Result<()> {
        succeeded(status).context(|| format!("{} refused work", self.completions.nic.name))
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let unused = UnusedPair { pair: self.pair, completions: Arc::clone(&self.completions) };
        // Soft-RoCE destroys a pair only once its packets are gone, and behind a pulled cable they
        // wait 3 s for ARP. A reset ends its access to memory at once, so a failover need not wait.
        let reset = ibv_qp_attr { qp_state: IBV_QPS_RESET, ..Zeroed::zeroed() };
        if self.completions.nic.is_soft_roce && self.modify(reset, 0).is_ok() {
            unused.destroy_in_background();
        }
    }
}

/// Dropping it destroys the queue pair.
struct UnusedPair {
    pair: NonNull<ibv_qp>,
    completions: Arc<CompletionQueue>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for UnusedPair {}

impl UnusedPair {
    /// With no thread to be had, it is destroyed here.
    fn destroy_in_background(self) {
        let (done, finished) = mpsc::channel();
        let thread = weft_core::spawn("weft-destroy", move || {
            drop(self);
            let _ = done.send(());
        });
        if let Ok(thread) = thread
            && finished.recv_timeout(DESTROY_PATIENCE).is_ok()
        {
            let _ = thread.join();
        }
    }
}

impl Drop for UnusedPair {
    fn drop(&mut self) {
        // SAFETY: the pair is ours. This fails only when the device is gone, and its DMA with it.
        unsafe { (self.completions.nic.api.destroy_qp)(self.pair.as_ptr()) };
    }
}

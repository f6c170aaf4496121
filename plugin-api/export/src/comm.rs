//! The entry points of an open connection. Those that move data neither allocate nor lock.

use crate::devices::MAX_MESSAGE;
use crate::guard::{Guard, guarded, null, output, refuse_null};
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};
use weft_abi::{self as abi, Code};
use weft_core::transport::{Buffer, Connection, MAX_GROUP, Receiver, Region, Request, Sender};
use weft_core::{DmaBuf, Error, Memory, MemoryKind, Result, error};

pub enum End {
    Sender(Box<dyn Sender>),
    Receiver(Box<dyn Receiver>),
}

/// What C holds as a comm. NCCL registers on one thread while it moves data on another, so it is
/// only ever shared.
///
/// `test` gets nothing but a request, so a request is its comm's address plus its index, for which
/// the alignment leaves room.
#[repr(align(256))]
pub struct Comm {
    end: End,
    guard: Guard,
}

const INDEX_MASK: usize = align_of::<Comm>() - 1;
const _: () = assert!(Request::LIMIT <= align_of::<Comm>());

impl Comm {
    pub fn create(end: End) -> *mut c_void {
        Box::into_raw(Box::new(Self { end, guard: Guard::default() })).cast()
    }

    fn connection(&self) -> &dyn Connection {
        match &self.end {
            End::Sender(sender) => &**sender,
            End::Receiver(receiver) => &**receiver,
        }
    }

    #[inline(always)]
    fn receiver(&self) -> Result<&dyn Receiver> {
        match &self.end {
            End::Receiver(receiver) => Ok(&**receiver),
            End::Sender(_) => Err(error!(Argument, "a comm from connect cannot receive or flush")),
        }
    }

    /// The pointer by which C names `request`: null for none.
    #[inline(always)]
    fn ticket(&self, request: Option<Request>) -> *mut c_void {
        let Some(Request(index)) = request else { return null_mut() };
        assert!(usize::from(index) < Request::LIMIT, "a request's index is past the limit");
        std::ptr::from_ref(self).cast_mut().wrapping_byte_add(index.into()).cast()
    }
}

/// Runs a call on `comm` that yields one pointer, which is null unless the call succeeds.
///
/// # Safety
/// `comm` must be null or live, and `result` null or valid for writes.
#[inline(always)]
unsafe fn call(
    comm: *mut c_void,
    result: *mut *mut c_void,
    body: impl FnOnce(&Comm) -> Result<*mut c_void>,
) -> Code {
    if result.is_null() {
        return refuse_null("the output for a request or memory handle");
    }
    // SAFETY: the caller vouches for both pointers.
    unsafe {
        // NCCL leaves an old request or a marker here, and takes anything but null as accepted.
        result.write(null_mut());
        let Some(comm) = comm.cast::<Comm>().as_ref() else { return refuse_null("the comm") };
        comm.guard.run(|| body(comm).map(|pointer| result.write(pointer)))
    }
}

/// A length in the C type of one version or another.
pub trait Length: Copy {
    fn bytes(self) -> Result<usize>;
}

impl Length for usize {
    #[inline(always)]
    fn bytes(self) -> Result<usize> {
        Ok(self)
    }
}

impl Length for c_int {
    #[inline(always)]
    fn bytes(self) -> Result<usize> {
        self.try_into().map_err(move |_| negative(self))
    }
}

#[cold]
fn negative(len: c_int) -> Error {
    error!(Argument, "a length of {len} bytes is negative; this ABI version ends at {MAX_MESSAGE}")
}

#[cold]
fn oversize(len: usize) -> Error {
    error!(Argument, "a message of {len} bytes exceeds the limit of {MAX_MESSAGE}; split it")
}

#[cold]
fn bad_count(count: c_int) -> Error {
    error!(Argument, "a group of {count} buffers is out of range: choose 1 to {MAX_GROUP}")
}

#[inline(always)]
fn buffer(data: *mut c_void, len: usize, tag: c_int, mhandle: *mut c_void) -> Result<Buffer> {
    if data.is_null() && len != 0 {
        return Err(null("the address of a buffer that is not empty"));
    }
    Ok(Buffer { address: data.cast(), len, tag, region: NonNull::new(mhandle).map(Region) })
}

/// Copies the caller's arrays into `room`. Null `tags` or `mhandles` stand for zeros.
///
/// # Safety
/// Each array must be null or hold `count` entries.
#[inline(always)]
unsafe fn gather<L: Length>(
    room: &mut [MaybeUninit<Buffer>; MAX_GROUP],
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut L,
    tags: *mut c_int,
    mhandles: *mut *mut c_void,
) -> Result<&[Buffer]> {
    if !(1..=MAX_GROUP as c_int).contains(&count) {
        return Err(bad_count(count));
    }
    if data.is_null() || sizes.is_null() {
        return Err(null("the array of buffers or of sizes"));
    }
    let group = &mut room[..count as usize];
    // SAFETY: `i` is below `count`, and the loop initialises all of `group`.
    unsafe {
        for (i, slot) in group.iter_mut().enumerate() {
            let tag = if tags.is_null() { 0 } else { *tags.add(i) };
            let mhandle = if mhandles.is_null() { null_mut() } else { *mhandles.add(i) };
            // Room beyond the longest message is legal, and never used.
            let len = (*sizes.add(i)).bytes()?.min(MAX_MESSAGE);
            slot.write(buffer(*data.add(i), len, tag, mhandle)?);
        }
        Ok(group.assume_init_ref())
    }
}

#[inline(always)]
pub unsafe extern "C" fn isend<L: Length>(
    comm: *mut c_void,
    data: *mut c_void,
    size: L,
    tag: c_int,
    mhandle: *mut c_void,
    request: *mut *mut c_void,
) -> Code {
    // SAFETY: the caller's pointers are valid or null, and it lends the buffer as `send` requires.
    unsafe {
        call(comm, request, |comm| {
            let End::Sender(sender) = &comm.end else {
                return Err(error!(Argument, "a comm from accept cannot send"));
            };
            let len = size.bytes()?;
            if len > MAX_MESSAGE {
                return Err(oversize(len));
            }
            Ok(comm.ticket(sender.send(&buffer(data, len, tag, mhandle)?)?))
        })
    }
}

pub unsafe extern "C" fn isend_v10(
    comm: *mut c_void,
    data: *mut c_void,
    size: usize,
    tag: c_int,
    mhandle: *mut c_void,
    _phandle: *mut c_void,
    request: *mut *mut c_void,
) -> Code {
    // SAFETY: NCCL passes a live comm, a buffer that lasts until the request is done, and a place
    // for the request.
    unsafe { isend(comm, data, size, tag, mhandle, request) }
}

#[inline(always)]
pub unsafe extern "C" fn irecv<L: Length>(
    comm: *mut c_void,
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut L,
    tags: *mut c_int,
    mhandles: *mut *mut c_void,
    request: *mut *mut c_void,
) -> Code {
    // SAFETY: the caller's pointers are valid or null, and it lends the buffers as `receive`
    // requires.
    unsafe {
        call(comm, request, |comm| {
            let mut room = [MaybeUninit::uninit(); MAX_GROUP];
            let group = gather(&mut room, count, data, sizes, tags, mhandles)?;
            Ok(comm.ticket(comm.receiver()?.receive(group)?))
        })
    }
}

pub unsafe extern "C" fn irecv_v10(
    comm: *mut c_void,
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut usize,
    tags: *mut c_int,
    mhandles: *mut *mut c_void,
    _phandles: *mut *mut c_void,
    request: *mut *mut c_void,
) -> Code {
    // SAFETY: NCCL passes a live comm, arrays of `count` entries whose buffers last until the
    // request is done, and a place for the request.
    unsafe { irecv(comm, count, data, sizes, tags, mhandles, request) }
}

pub unsafe extern "C" fn iflush(
    comm: *mut c_void,
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut c_int,
    mhandles: *mut *mut c_void,
    request: *mut *mut c_void,
) -> Code {
    // SAFETY: NCCL passes a live comm, arrays of `count` entries, and a place for the request.
    unsafe {
        call(comm, request, |comm| {
            let mut room = [MaybeUninit::uninit(); MAX_GROUP];
            let group = gather(&mut room, count, data, sizes, null_mut(), mhandles)?;
            Ok(comm.ticket(comm.receiver()?.flush(group)?))
        })
    }
}

pub unsafe extern "C" fn test(request: *mut c_void, done: *mut c_int, sizes: *mut c_int) -> Code {
    let index = Request((request.addr() & INDEX_MASK) as u16);
    let comm = request.map_addr(|address| address & !INDEX_MASK).cast::<Comm>();
    // SAFETY: the caller's pointers are valid or null, and a live request's comm is live.
    let (done, comm) = unsafe { (output(done, 0, "test's done flag"), comm.as_ref()) };
    let done = match done {
        Ok(done) => done,
        Err(error) => return guarded(|| Err(error)),
    };
    let Some(comm) = comm else { return refuse_null("the request") };
    comm.guard.run(|| {
        let mut lengths = [0; MAX_GROUP];
        let finished = match &comm.end {
            // For a send, `sizes` points to exactly one `int`.
            End::Sender(sender) => sender.test(index, &mut lengths)?.map(|count| count.min(1)),
            End::Receiver(receiver) => receiver.test(index, &mut lengths)?,
        };
        let Some(count) = finished else { return Ok(()) };
        // SAFETY: `sizes` has an entry for each message of the request.
        let report = |(i, &len): (usize, &usize)| unsafe { sizes.add(i).write(len as c_int) };
        match count {
            _ if sizes.is_null() => {}
            1 => report((0, &lengths[0])),
            _ => lengths.iter().take(count).enumerate().for_each(report),
        }
        *done = 1;
        Ok(())
    })
}

pub unsafe extern "C" fn reg_mr<L: Length>(
    comm: *mut c_void,
    address: *mut c_void,
    len: L,
    kind: c_int,
    mhandle: *mut *mut c_void,
) -> Code {
    // SAFETY: NCCL passes a live comm, memory that outlives its registration, and a place for the
    // handle.
    unsafe { register(comm, address, len, kind, None, mhandle) }
}

pub unsafe extern "C" fn reg_mr_dma_buf<L: Length>(
    comm: *mut c_void,
    address: *mut c_void,
    len: L,
    kind: c_int,
    offset: u64,
    fd: c_int,
    mhandle: *mut *mut c_void,
) -> Code {
    // SAFETY: NCCL passes a live comm, memory that outlives its registration, a descriptor that is
    // open during the call, and a place for the handle.
    unsafe { register(comm, address, len, kind, Some((fd, offset)), mhandle) }
}

/// `dmabuf` is a descriptor, and the offset of `address` in it.
unsafe fn register<L: Length>(
    comm: *mut c_void,
    address: *mut c_void,
    len: L,
    kind: c_int,
    dmabuf: Option<(c_int, u64)>,
    mhandle: *mut *mut c_void,
) -> Code {
    // SAFETY: the caller's pointers are valid or null, its descriptor stays open for this call,
    // and its memory stays mapped until `deregMr`.
    unsafe {
        call(comm, mhandle, |comm| {
            let kind = match kind {
                abi::PTR_HOST => MemoryKind::Host,
                abi::PTR_CUDA => MemoryKind::Cuda,
                _ => {
                    return Err(error!(
                        Argument,
                        "memory type {kind} is neither host (1) nor CUDA (2)"
                    ));
                }
            };
            let len = len.bytes()?;
            if address.addr().checked_add(len).is_none() {
                return Err(error!(Argument, "{len} bytes at {address:p} pass the end of memory"));
            }
            // RCCL means by -1 a buffer in several segments, which one registration cannot cover.
            if let Some((fd @ ..0, _)) = dmabuf {
                return Err(error!(
                    Argument,
                    "descriptor {fd} is not a dma-buf; use regMr for memory that has none"
                ));
            }
            let dmabuf =
                dmabuf.map(|(fd, offset)| DmaBuf { fd: BorrowedFd::borrow_raw(fd), offset });
            let memory = Memory { address: address.cast(), len, kind, dmabuf };
            Ok(comm.connection().register(memory)?.0.as_ptr())
        })
    }
}

/// Never fails, like `close`: an error would make NCCL skip the cleanup of its other connections.
/// Both get null after a failed set-up.
pub unsafe extern "C" fn dereg_mr(comm: *mut c_void, mhandle: *mut c_void) -> Code {
    // SAFETY: the comm is live or null, and the handle is null or came from its `regMr`.
    unsafe {
        if let (Some(comm), Some(region)) = (comm.cast::<Comm>().as_ref(), NonNull::new(mhandle)) {
            // The memory is freed next, so even a comm that panicked has to let go of it.
            comm.guard.run_regardless(|| comm.connection().deregister(Region(region)));
        }
    }
    abi::SUCCESS
}

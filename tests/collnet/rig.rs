//! Ranks that each have their own instance of the plugin. One thread drives them all, which works
//! only because no call but `connect` waits.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use weft_abi::{self as abi, Code, CollNetV12, NetV12};
use weft_collectives::{DataType, Operator};
use weft_core::transport::Handle;
use weft_testing::hosts::{Host, isolated_with};

const COMMUNICATOR: u64 = 7;
const PATIENCE: Duration = Duration::from_secs(60);

/// Runs the calling test in a network of its own, with CollNet enabled and these `settings`.
pub fn enabled(settings: &[(&str, &str)], test: impl FnOnce()) {
    let usual = [("NCCL_COLLNET_ENABLE", "1"), ("NCCL_SOCKET_IFNAME", "lo")];
    isolated_with(|command| _ = command.envs(usual).envs(settings.iter().copied()), test);
}

/// A private instance of the shipped library, whose net table has had its `init`.
pub struct Plugin {
    library: *mut c_void,
    pub host: Host,
    pub net: &'static NetV12,
    pub table: &'static CollNetV12,
    net_context: *mut c_void,
}

// SAFETY: the pointers are only names, and NCCL also calls from several threads.
unsafe impl Sync for Plugin {}

impl Plugin {
    pub fn load(host: &Host) -> Self {
        static COPIES: AtomicUsize = AtomicUsize::new(0);
        let name = format!("collnet-{}-{}.so", std::process::id(), COPIES.fetch_add(1, Relaxed));
        let copy = std::env::temp_dir().join(name);
        std::fs::copy(weft_testing::library(), &copy).unwrap();
        let path = CString::new(copy.to_str().unwrap()).unwrap();
        let (host, mut net_context) = (host.enter().clone(), null_mut());
        // SAFETY: the library is ours, those are the tables' types, and `init` allows the nulls.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
            std::fs::remove_file(copy).unwrap();
            assert!(!library.is_null());
            let net: &NetV12 = symbol(library, c"ncclNetPlugin_v12");
            let code = net.init.unwrap()(&mut net_context, COMMUNICATOR, null_mut(), None, None);
            assert_eq!(code, abi::SUCCESS);
            Self {
                library,
                host,
                net,
                table: symbol(library, c"ncclCollNetPlugin_v12"),
                net_context,
            }
        }
    }

    /// # Safety
    /// `name` must be that of a `T`.
    pub unsafe fn table<T>(&self, name: &CStr) -> &'static T {
        // SAFETY: the caller vouches for the type.
        unsafe { symbol(self.library, name) }
    }

    /// CollNet's context, or `None` if it is not offered.
    pub fn init(&self) -> Option<*mut c_void> {
        let mut context = null_mut();
        // SAFETY: the place is valid, and the logger may be null.
        let code = unsafe { self.table.init.unwrap()(&mut context, COMMUNICATOR, None) };
        (code == abi::SUCCESS).then_some(context)
    }

    /// Returns the listener, as a number, and its handle.
    pub fn listen(&self) -> (usize, Handle) {
        self.host.enter();
        let (context, mut handle, mut listener) = (self.init().unwrap(), [0; _], null_mut());
        // SAFETY: there is room for a handle and a listener.
        let code = unsafe {
            self.table.listen.unwrap()(context, 0, (&raw mut handle).cast(), &mut listener)
        };
        assert_eq!(code, abi::SUCCESS);
        (listener.expose_provenance(), handle)
    }

    /// Returns the comm, as a number.
    pub fn connect(&self, handles: &[Handle], rank: usize, listener: usize) -> Result<usize, Code> {
        self.host.enter();
        let mut pointers: Vec<_> = handles.iter().map(|it| it.as_ptr().cast_mut().cast()).collect();
        let (ranks, rank, mut comm) = (handles.len() as c_int, rank as c_int, null_mut());
        // SAFETY: there is a handle for each rank, and the listener is this instance's.
        unsafe {
            let connect = self.table.connect.unwrap();
            check(connect(pointers.as_mut_ptr(), ranks, rank, pointer(listener), &mut comm))?;
            check(self.table.close_listen.unwrap()(pointer(listener)))?;
        }
        Ok(comm.expose_provenance())
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        self.host.enter();
        // SAFETY: the context is live, and NCCL ends the tables in this order.
        unsafe {
            assert_eq!(self.net.finalize.unwrap()(self.net_context), abi::SUCCESS);
            assert_eq!(self.table.finalize.unwrap()(self.net_context), abi::SUCCESS);
        }
    }
}

/// # Safety
/// `name` must be that of a `T` in `library`, which is never unloaded.
unsafe fn symbol<T>(library: *mut c_void, name: &CStr) -> &'static T {
    // SAFETY: the caller vouches for the type.
    unsafe { libc::dlsym(library, name.as_ptr()).cast::<T>().as_ref().unwrap() }
}

fn pointer(address: usize) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(address)
}

pub fn check(code: Code) -> Result<(), Code> {
    if code == abi::SUCCESS { Ok(()) } else { Err(code) }
}

/// One all-reduce, whose input and output lie `at` this offset in their halves of the memory.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub at: usize,
    pub count: usize,
    pub datatype: DataType,
    pub operator: Operator,
}

impl Call {
    pub fn sum_of_u32(at: usize, bytes: usize) -> Self {
        Self { at, count: bytes / 4, datatype: DataType::U32, operator: Operator::Sum }
    }

    pub fn len(&self) -> usize {
        self.count * self.datatype.size()
    }
}

/// A member of a group. Like NCCL, it registers one area twice: for inputs and for outputs.
pub struct Rank {
    pub comm: *mut c_void,
    pub memory: *mut u8,
    pub mhandles: [*mut c_void; 2],
    pub plugin: Plugin,
}

impl Rank {
    /// The bytes of inputs, and of outputs.
    pub const HALF: usize = 8 << 20;

    fn new(plugin: Plugin, comm: usize) -> Self {
        let (access, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let (comm, len, mut mhandles) = (pointer(comm), 2 * Self::HALF, [null_mut(); 2]);
        // SAFETY: the mapping is new, and is never unmapped.
        unsafe {
            let memory = libc::mmap(null_mut(), len, access, kind, -1, 0);
            assert_ne!(memory, libc::MAP_FAILED);
            for mhandle in &mut mhandles {
                check(plugin.table.reg_mr.unwrap()(comm, memory, len, abi::PTR_HOST, mhandle))
                    .unwrap();
            }
            Self { comm, memory: memory.cast(), mhandles, plugin }
        }
    }

    pub fn fill(&self, call: &Call, input: &[u8]) {
        assert!(input.len() == call.len() && call.at + input.len() <= Self::HALF);
        // SAFETY: the range is within the mapping, and no pending call uses it.
        unsafe { self.memory.add(call.at).copy_from(input.as_ptr(), input.len()) };
    }

    pub fn output(&self, call: &Call) -> Vec<u8> {
        assert!(call.at + call.len() <= Self::HALF);
        // SAFETY: the range is within the mapping, and no pending call uses it.
        unsafe { std::slice::from_raw_parts(self.memory.add(Self::HALF + call.at), call.len()) }
            .to_vec()
    }

    /// The request, which is null if the call was declined.
    pub fn start(&self, call: &Call) -> Result<*mut c_void, Code> {
        self.plugin.host.enter();
        let [input, output] =
            [0, Self::HALF].map(|half| self.memory.wrapping_add(half + call.at).cast());
        let (datatype, operator) = (call.datatype as c_int, call.operator as c_int);
        let ([first, second], mut request) = (self.mhandles, null_mut());
        let iallreduce = self.plugin.table.iallreduce.unwrap();
        // SAFETY: the comm is live, and the plugin checks the buffers against their registrations.
        check(unsafe {
            iallreduce(
                self.comm,
                input,
                output,
                call.count,
                datatype,
                operator,
                first,
                second,
                &mut request,
            )
        })?;
        Ok(request)
    }

    /// The call's length, once it is done.
    pub fn test(&self, request: *mut c_void) -> Result<Option<usize>, Code> {
        self.plugin.host.enter();
        let (mut done, mut size) = (0, 0);
        // SAFETY: the request is of this rank's live comm.
        check(unsafe { self.plugin.table.test.unwrap()(request, &mut done, &mut size) })?;
        Ok((done == 1).then_some(size as usize))
    }

    pub fn deregister(&mut self, which: usize) {
        let mhandle = std::mem::replace(&mut self.mhandles[which], null_mut());
        self.plugin.host.enter();
        // SAFETY: the comm is live or null, and the handle is its own or null.
        check(unsafe { self.plugin.table.dereg_mr.unwrap()(self.comm, mhandle) }).unwrap();
    }

    pub fn close(&mut self) {
        let comm = std::mem::replace(&mut self.comm, null_mut());
        self.plugin.host.enter();
        // SAFETY: the comm is live or null, and is not used again.
        check(unsafe { self.plugin.table.close_coll.unwrap()(comm) }).unwrap();
    }

    /// Makes any later access to the memory a fault.
    pub fn forbid_memory(&self) {
        // SAFETY: the range is this rank's mapping.
        let status = unsafe { libc::mprotect(self.memory.cast(), 2 * Self::HALF, libc::PROT_NONE) };
        assert_eq!(status, 0);
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        (0..2).for_each(|which| self.deregister(which));
        self.close();
    }
}

/// Forms a group with one rank on each of `hosts`.
pub fn group_on(hosts: &[Host]) -> Vec<Rank> {
    let plugins: Vec<_> = hosts.iter().map(Plugin::load).collect();
    let (listeners, handles): (Vec<_>, Vec<_>) = plugins.iter().map(Plugin::listen).unzip();
    let comms: Vec<_> = std::thread::scope(|scope| {
        let (plugins, listeners, handles) = (&plugins, &listeners, &handles);
        let join = |rank: usize| {
            scope.spawn(move || plugins[rank].connect(handles, rank, listeners[rank]))
        };
        let threads: Vec<_> = (0..hosts.len()).map(join).collect();
        threads.into_iter().map(|thread| thread.join().unwrap().unwrap()).collect()
    });
    plugins.into_iter().zip(comms).map(|(plugin, comm)| Rank::new(plugin, comm)).collect()
}

/// Forms a group over the loopback interface.
pub fn group(ranks: usize) -> Vec<Rank> {
    group_on(&vec![Host::current(); ranks])
}

/// Polls until `is_over`.
#[track_caller]
pub fn wait(mut is_over: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_over() {
        assert!(began.elapsed() < PATIENCE, "still waiting after {PATIENCE:?}");
        std::thread::yield_now();
    }
}

/// Starts all of `calls` on every rank, and returns each rank's requests.
pub fn start_all(group: &[Rank], calls: &[Call]) -> Vec<Vec<*mut c_void>> {
    let start = |rank: &Rank| calls.iter().map(|call| rank.start(call).unwrap()).collect();
    group.iter().map(start).collect()
}

/// Tests each rank's oldest request, as NCCL does, until all are done.
pub fn finish_all(group: &[Rank], calls: &[Call], requests: &[Vec<*mut c_void>]) {
    let mut finished = vec![0; group.len()];
    wait(|| {
        for ((rank, requests), finished) in group.iter().zip(requests).zip(&mut finished) {
            if let Some(&request) = requests.get(*finished)
                && let Some(len) = rank.test(request).unwrap()
            {
                assert_eq!(len, calls[*finished].len());
                *finished += 1;
            }
        }
        finished.iter().all(|&count| count == calls.len())
    });
}

pub fn run(group: &[Rank], calls: &[Call]) {
    finish_all(group, calls, &start_all(group, calls));
}

/// Bytes that depend on nothing but the `seed`.
pub fn noise(seed: usize, len: usize) -> Vec<u8> {
    let mut state = (seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut bytes = vec![0; len.next_multiple_of(8)];
    for word in bytes.as_chunks_mut().0 {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        *word = state.to_le_bytes();
    }
    bytes.truncate(len);
    bytes
}

/// Sums of `u32`, side by side in the memory, and what each must come to.
pub struct Sums {
    pub calls: Vec<Call>,
    expected: Vec<Vec<u8>>,
}

impl Sums {
    /// Fills every rank's inputs for calls of these `lengths` in bytes.
    pub fn prepare(group: &[Rank], seed: usize, lengths: &[usize]) -> Self {
        let (mut calls, mut expected, mut at) = (Vec::new(), Vec::new(), 0);
        for &len in lengths {
            let (call, mut total) = (Call::sum_of_u32(at, len), vec![0; len]);
            for (index, rank) in group.iter().enumerate() {
                let input = noise(seed << 40 | at << 8 | index, len);
                rank.fill(&call, &input);
                for (total, &part) in total.as_chunks_mut().0.iter_mut().zip(input.as_chunks().0) {
                    *total = u32::from_ne_bytes(*total)
                        .wrapping_add(u32::from_ne_bytes(part))
                        .to_ne_bytes();
                }
            }
            calls.push(call);
            expected.push(total);
            at += len;
        }
        Self { calls, expected }
    }

    #[track_caller]
    pub fn verify(&self, group: &[Rank]) {
        for (call, expected) in self.calls.iter().zip(&self.expected) {
            for (index, rank) in group.iter().enumerate() {
                assert!(
                    rank.output(call) == *expected,
                    "rank {index} of {}: {call:?}",
                    group.len()
                );
            }
        }
    }
}

/// Runs sums of these `lengths`, all in flight together, and checks them.
#[track_caller]
pub fn check_sums(group: &[Rank], seed: usize, lengths: &[usize]) {
    let sums = Sums::prepare(group, seed, lengths);
    run(group, &sums.calls);
    sums.verify(group);
}

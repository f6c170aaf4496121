//! Corrects NCCL's choice of algorithm, protocol and channels for TCP. NCCL finds this tuner in the net
//! plugin's file whenever the user has no other.
//!
//! NCCL's cost model is fitted to RDMA, where a message is nearly free and so are LL's doubled
//! bytes. Over TCP the CPU pays for both. The tuner only makes choices dearer, so it never enables
//! what NCCL or the user has ruled out.
//!
//! Ranks that are tuned differently hang, and one job may have hosts with RDMA and hosts without. So
//! the tuner never asks which transport this rank has. It goes by the settings, and by the table of
//! costs, which NCCL makes from the worst path of any rank.
//!
//! RCCL gets no table: the rules are unmeasured there, and its v5 constants have another layout.
//!
//! There is no table for NCCL before 2.28, where a process can lose a net plugin's tuner when it
//! destroys a communicator, while its peers keep theirs.

use std::ffi::{c_char, c_int, c_void};
use std::ops::RangeInclusive;
use std::sync::OnceLock;
use weft_core::Env;

const BROADCAST: c_int = 0;
const REDUCE: c_int = 1;
const ALL_GATHER: c_int = 2;
const ALL_REDUCE: c_int = 4;
const TREE: usize = 0;
const RING: usize = 1;
const LL: usize = 0;
const LL128: usize = 1;

/// With more than this in one step, LL's extra bytes cost more than its lower latency saves.
const LL_STEP_LIMIT: usize = 16 << 10;
/// The same for a tree, where Simple needs half the messages that it does in a ring.
const LL_TREE_LIMIT: usize = 4 << 10;
/// Up to this size, an all-reduce is bound by its number of steps, and a tree takes fewer.
const TREE_LIMIT: usize = 256 << 10;
/// Except with one GPU a host, where a ring's shorter steps win from this times the ranks squared.
const RING_FROM: usize = 512;
/// Such a ring needs no second channel for steps up to this size.
const ONE_CHANNEL_STEP: usize = 256 << 10;
const PENALTY: f32 = 100.0;
/// With no GPUDirect, a channel moves about 5 GB/s between the GPU and the host, so NCCL's usual
/// two hold back any fast link. It plans four from this speed.
const FOUR_CHANNELS_MBPS: u64 = 240_000;
/// At these sizes, more than two channels for each GPU only make more and smaller messages. Below
/// them NCCL uses fewer by itself.
const FEW_CHANNELS: RangeInclusive<usize> = 16 << 10..=4 << 20;
/// NCCL takes our number in place of its own, which gives a channel about this much.
const CHANNEL_BYTES: usize = 32 << 10;

/// Whether NCCL is to find the tuner. Unset until the transport has opened.
pub static IS_OFFERED: OnceLock<bool> = OnceLock::new();

/// The factor by which to scale the `speeds` of this host's interfaces, which keeps them in
/// proportion. Hosts may differ in it, since NCCL plans for the slowest.
pub fn speed_scale(speeds: impl Iterator<Item = u32>) -> u16 {
    let total: u64 = speeds.map(u64::from).sum();
    FOUR_CHANNELS_MBPS.div_ceil(total.max(1)).try_into().unwrap_or(u16::MAX)
}

struct Call {
    collective: c_int,
    bytes: usize,
    ranks: usize,
    hosts: usize,
}

impl Call {
    /// The one of tree and ring that is known to be slower.
    fn slower_algorithm(&self) -> Option<usize> {
        let &Self { collective, bytes, ranks, hosts } = self;
        let ring_sizes = RING_FROM.saturating_mul(ranks * ranks)..=*FEW_CHANNELS.end();
        match collective {
            ALL_REDUCE if ranks == hosts && ring_sizes.contains(&bytes) => Some(TREE),
            ALL_REDUCE if bytes <= TREE_LIMIT => Some(RING),
            _ => None,
        }
    }

    fn is_too_long_for_ll(&self, algorithm: usize) -> bool {
        match (algorithm, self.collective) {
            (TREE, _) => self.bytes > LL_TREE_LIMIT,
            (_, BROADCAST | REDUCE) => self.bytes > LL_STEP_LIMIT,
            _ => self.bytes / self.ranks > LL_STEP_LIMIT,
        }
    }

    /// Each fault counts, so that a user who allows one algorithm still gets its better protocol.
    fn penalty(&self, algorithm: usize, protocol: usize) -> f32 {
        let slower = self.slower_algorithm() == Some(algorithm);
        let bloated = protocol == LL && self.is_too_long_for_ll(algorithm);
        PENALTY.powi(i32::from(slower) + i32::from(bloated))
    }

    fn channels(&self) -> Option<usize> {
        let &Self { collective, bytes, ranks, hosts } = self;
        if self.slower_algorithm() == Some(TREE) && bytes / ranks <= ONE_CHANNEL_STEP {
            return Some(1);
        }
        // From 2.29, NCCL asks about a group of broadcasts as an all-gather, and then uses our
        // number even if it has fewer channels. For every other call it is only a limit.
        (collective != ALL_GATHER && FEW_CHANNELS.contains(&bytes))
            .then(|| (bytes / CHANNEL_BYTES).clamp(2, 2 * ranks.div_ceil(hosts)))
    }
}

/// Whether some rank may be on TCP, by a table of `costs` with `protocols` in each row.
///
/// Left to itself, NCCL allows LL128 only if every rank has GPUDirect through a NIC close to its
/// GPU, which a host on TCP never has. Without LL either, a list of protocols is in force, such as
/// the env plugin's, and the table says nothing.
fn may_cross_tcp(costs: &[f32], protocols: usize) -> bool {
    let is_allowed = |protocol| {
        costs.chunks_exact(protocols).any(|row| row.get(protocol).is_some_and(|&cost| cost >= 0.0))
    };
    is_allowed(LL) && !is_allowed(LL128)
}

/// The context is not a pointer. Its low half is the number of ranks, or 0 where the tuner does
/// nothing, and its high half the number of hosts.
type Context = *mut c_void;
type Unused = *const c_void;

unsafe extern "C" fn init(
    context: *mut Context,
    id: u64,
    ranks: usize,
    hosts: usize,
    _logger: Unused,
    _domains: Unused,
    _constants: Unused,
) -> c_int {
    // NCCL also asks for a communicator on another network. Whether this process has others on ours
    // may differ between its ranks.
    let is_ours = IS_OFFERED.get() == Some(&true) && weft_export::serves(id);
    // A list of protocols hides what `may_cross_tcp` looks for. NCCL reads it now too, for each
    // communicator, whereas ranks may have opened the transport before and after it was set.
    let has_no_list = || std::env::var_os("NCCL_PROTO").is_none_or(|list| list.is_empty());
    let ranks = if hosts > 1 && is_ours && has_no_list() { ranks } else { 0 };
    // SAFETY: NCCL passes a place for the context.
    unsafe { context.write(std::ptr::without_provenance_mut(hosts << 32 | ranks)) };
    0
}

unsafe extern "C" fn advise(
    context: Context,
    collective: c_int,
    bytes: usize,
    _batched: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    _registered: c_int,
    channels: *mut c_int,
) -> c_int {
    let (hosts, ranks) = (context.addr() >> 32, context.addr() as u32 as usize);
    let protocols = protocols.max(0) as usize;
    if ranks == 0 || protocols == 0 {
        return 0;
    }
    // SAFETY: whatever its declared type, NCCL passes one array with a row for each algorithm.
    let costs =
        unsafe { std::slice::from_raw_parts_mut(costs, algorithms.max(0) as usize * protocols) };
    if !may_cross_tcp(costs, protocols) {
        return 0;
    }
    let call = Call { collective, bytes, ranks, hosts };
    if let Some(few) = call.channels() {
        // SAFETY: NCCL passes a place for the limit.
        unsafe { channels.write(few as c_int) };
    }
    for (index, cost) in costs.iter_mut().enumerate() {
        // A negative cost marks a choice that is not available.
        if *cost > 0.0 {
            *cost *= call.penalty(index / protocols, index % protocols);
        }
    }
    0
}

extern "C" fn finalize(_: Context) -> c_int {
    0
}

type Init = unsafe extern "C" fn(*mut Context, u64, usize, usize, Unused, Unused, Unused) -> c_int;
type Advise = unsafe extern "C" fn(
    Context,
    c_int,
    usize,
    c_int,
    *mut f32,
    c_int,
    c_int,
    c_int,
    *mut c_int,
) -> c_int;

#[repr(C)]
struct Tuner(*const c_char, Init, Advise, extern "C" fn(Context) -> c_int);

// SAFETY: its one pointer is to a constant string.
unsafe impl Sync for Tuner {}

static V5: Tuner = Tuner(c"weft".as_ptr(), init, advise, finalize);

/// What `dlsym` finds. NCCL drops parts of its own model, such as the efficiency policy, as soon as
/// it has any tuner, so where the settings rule ours out it must not exist.
///
/// NCCL looks once, after the first communicator has chosen its network. If that was not ours, a
/// later one may still be, and ranks must agree on having a tuner whichever came first.
extern "C" fn offered_table() -> Option<&'static Tuner> {
    let could_be_wanted =
        || !crate::rccl::is_loaded() && weft_bundle::may_want_tuning(&Env::capture());
    IS_OFFERED.get().copied().unwrap_or_else(could_be_wanted).then_some(&V5)
}

/// An indirect function: the dynamic loader calls it, and takes its result as the symbol's address.
#[unsafe(export_name = "ncclTunerPlugin_v5")]
#[unsafe(naked)]
extern "C" fn resolve() -> Option<&'static Tuner> {
    std::arch::naked_asm!(
        ".type ncclTunerPlugin_v5, %gnu_indirect_function",
        #[cfg(target_arch = "x86_64")]
        "jmp {0}",
        #[cfg(target_arch = "aarch64")]
        "b {0}",
        sym offered_table,
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::ptr::{null, null_mut};
    use weft_abi::{NetV12, PropertiesV12};
    use weft_testing::hosts::{isolated, isolated_with};
    use weft_testing::nic;

    const UNTOUCHED: [f32; 6] = [1.0, -1.0, 1.0, 1.0, -1.0, 1.0];

    const COMMUNICATOR: u64 = 7;

    /// A table of the shipped library.
    ///
    /// # Safety
    /// `name` must be that of a `T`.
    unsafe fn table<T>(name: &std::ffi::CStr) -> &'static T {
        let path = std::ffi::CString::new(weft_testing::library().to_str().unwrap()).unwrap();
        // SAFETY: the symbol is a `T`, in a library that is ours and is never unloaded.
        unsafe { &*libc::dlsym(libc::dlopen(path.as_ptr(), libc::RTLD_NOW), name.as_ptr()).cast() }
    }

    /// Puts the communicator `id` on the shipped net plugin, and returns what takes it off.
    fn serve(id: u64) -> impl FnOnce() {
        let mut context = null_mut();
        // SAFETY: that is the table's type, and `init` allows null for all but the context.
        unsafe {
            let net = table::<NetV12>(c"ncclNetPlugin_v12");
            assert_eq!(net.init.unwrap()(&mut context, id, null_mut(), None, None), 0);
            move || assert_eq!(net.finalize.unwrap()(context), 0)
        }
    }

    /// The costs of tree and ring, each with LL, LL128 and Simple, and the number of channels, after
    /// the shipped library's tuner has seen them.
    fn advised(job: (usize, usize), collective: c_int, bytes: usize) -> ([f32; 6], i32) {
        advised_on(UNTOUCHED, job, collective, bytes)
    }

    fn advised_on(
        mut costs: [f32; 6],
        (ranks, hosts): (usize, usize),
        collective: c_int,
        bytes: usize,
    ) -> ([f32; 6], i32) {
        let (mut context, mut channels) = (null_mut(), 0);
        // SAFETY: that is the table's type, the places are valid, and the costs are two rows of three.
        unsafe {
            let tuner = table::<Tuner>(c"ncclTunerPlugin_v5");
            tuner.1(&mut context, COMMUNICATOR, ranks, hosts, null(), null(), null());
            tuner.2(context, collective, bytes, 1, costs.as_mut_ptr(), 2, 3, 0, &mut channels);
        }
        (costs, channels)
    }

    fn first_device() -> String {
        let mut properties = PropertiesV12::default();
        // SAFETY: that is the table's type, and a device's name is a string that is never freed.
        unsafe {
            let net = table::<NetV12>(c"ncclNetPlugin_v12");
            assert_eq!(net.get_properties.unwrap()(0, &mut properties), 0);
            std::ffi::CStr::from_ptr(properties.name).to_string_lossy().into_owned()
        }
    }

    #[test]
    fn it_steers_only_communicators_that_use_weft_on_several_hosts() {
        isolated(|| check_advice("lo"));
    }

    #[test]
    fn a_host_with_rdma_gets_the_advice_of_one_without() {
        let with_card = |test: &mut _| _ = nic::Host::with_one_card().configure(test);
        isolated_with(with_card, || check_advice("mlx5_0"));
    }

    #[test]
    fn so_does_one_that_names_its_transport() {
        let named = |test: &mut _| {
            nic::Host::with_one_card().configure(test).env("WEFT_TRANSPORT", "verbs");
        };
        isolated_with(named, || check_advice("mlx5_0"));
    }

    /// NCCL reads the list for each communicator, and some ranks may have had an earlier one.
    #[test]
    fn a_list_of_protocols_counts_from_when_it_is_set() {
        isolated(|| {
            let _served = serve(COMMUNICATOR);
            assert_ne!(advised((2, 2), ALL_REDUCE, 64 << 10), (UNTOUCHED, 0));
            // SAFETY: the test is alone in its process, and has no connection.
            unsafe { std::env::set_var("NCCL_PROTO", "^LL128") };
            assert_eq!(advised((2, 2), ALL_REDUCE, 64 << 10), (UNTOUCHED, 0));
        });
    }

    /// All that a rank is told, whichever `device` it has.
    fn check_advice(device: &str) {
        let costs = |collective, bytes| advised((4, 2), collective, bytes).0;
        assert_eq!(costs(ALL_REDUCE, 64 << 10), UNTOUCHED);
        let _another = serve(COMMUNICATOR + 1);
        assert_eq!(costs(ALL_REDUCE, 64 << 10), UNTOUCHED);
        let finalize = serve(COMMUNICATOR);
        assert_eq!(first_device(), device);
        let (with_ll128, only_simple) = ([1.0; 6], [-1.0, -1.0, 1.0, -1.0, -1.0, 1.0]);
        for table in [with_ll128, only_simple] {
            assert_eq!(advised_on(table, (2, 2), ALL_REDUCE, 64 << 10), (table, 0));
        }
        assert_eq!(advised((4, 1), ALL_REDUCE, 64 << 10), (UNTOUCHED, 0));
        assert_eq!(costs(ALL_REDUCE, 8), [1.0, -1.0, 1.0, 100.0, -1.0, 100.0]);
        assert_eq!(costs(ALL_REDUCE, 64 << 10), [100.0, -1.0, 1.0, 100.0, -1.0, 100.0]);
        assert_eq!(costs(ALL_REDUCE, 128 << 10), [100.0, -1.0, 1.0, 1e4, -1.0, 100.0]);
        assert_eq!(costs(ALL_REDUCE, 1 << 20), [100.0, -1.0, 1.0, 100.0, -1.0, 1.0]);
        assert_eq!(costs(ALL_GATHER, 64 << 10)[3..], UNTOUCHED[3..]);
        assert_eq!(costs(BROADCAST, 64 << 10)[3..], [100.0, -1.0, 1.0]);
        let sizes = [8, 16 << 10, 256 << 10, 4 << 20, 8 << 20];
        let channels = |ranks| sizes.map(|bytes| advised((ranks, 2), ALL_REDUCE, bytes).1);
        assert_eq!([channels(2), channels(16)], [[0, 1, 1, 2, 0], [0, 2, 8, 16, 0]]);
        assert_eq!(sizes.map(|bytes| advised((16, 2), ALL_GATHER, bytes).1), [0; 5]);
        finalize();
        assert_eq!(costs(ALL_REDUCE, 64 << 10), UNTOUCHED);
    }

    #[test]
    fn it_is_offered_only_where_it_could_steer() {
        const PROBE: &str = "import ctypes, sys
library, context = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
find = ctypes.CDLL(None).dlsym
find.restype, find.argtypes = ctypes.c_void_p, [ctypes.c_void_p, ctypes.c_char_p]
before = find(library._handle, b'ncclTunerPlugin_v5')
init = (ctypes.c_void_p * 2).in_dll(library, 'ncclNetPlugin_v12')[1]
assert ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 5)(init)(ctypes.byref(context), 1, 0, 0, 0) == 0
print(bool(before), bool(find(library._handle, b'ncclTunerPlugin_v5')))";
        let others = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(weft_testing::library(), others.path().join("libnccl-tuner.so"))
            .unwrap();
        for (name, value, offered) in [
            ("WEFT_TRANSPORT", "tcp", "True True"),
            ("WEFT_TRANSPORT", "auto", "True True"),
            ("NCCL_CTA_POLICY", "ZERO", "True True"),
            ("WEFT_TRANSPORT", "ucx", "False False"),
            ("WEFT_TUNER", "off", "False False"),
            ("NCCL_NET", "IB", "False False"),
            ("NCCL_CTA_POLICY", "1", "False False"),
            ("NCCL_CTA_POLICY", "default|Efficiency", "False False"),
            ("LD_LIBRARY_PATH", others.path().to_str().unwrap(), "True False"),
        ] {
            let mut probe = std::process::Command::new("python3");
            probe.args(["-c", PROBE]).arg(weft_testing::library());
            probe.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1").env(name, value);
            let printed = probe.output().unwrap();
            assert_eq!(String::from_utf8_lossy(&printed.stdout).trim(), offered, "{name}={value}");
        }
    }

    #[test]
    fn one_gpu_a_host_takes_a_ring_from_a_size_that_grows_with_the_ranks() {
        let slower = |ranks, hosts| {
            let call = |bytes| Call { collective: ALL_REDUCE, bytes, ranks, hosts };
            [8, 2 << 10, 32 << 10, 1 << 20, 8 << 20].map(|bytes| call(bytes).slower_algorithm())
        };
        let (tree, ring) = (Some(TREE), Some(RING));
        assert_eq!(slower(2, 2), [ring, tree, tree, tree, None]);
        assert_eq!(slower(8, 8), [ring, ring, tree, tree, None]);
        assert_eq!(slower(1024, 1024), [ring, ring, ring, None, None]);
        assert_eq!(slower(8, 2), [ring, ring, ring, None, None]);
    }

    #[test]
    fn slow_hosts_are_scaled_up_to_four_channels() {
        assert_eq!(speed_scale([10_000, 1000].into_iter()), 22);
        assert_eq!(speed_scale([400_000].into_iter()), 1);
    }
}

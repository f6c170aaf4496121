use super::*;
use std::ptr::null;
use weft_abi::{NetV12, PropertiesV12};
use weft_testing::hosts::{isolated, isolated_with};
use weft_testing::nic;

/// The costs of each algorithm, with LL, LL128 and Simple.
type Costs = [[f32; 3]; 7];

const NONE: [f32; 3] = [-1.0; 3];
const ONLY_SIMPLE: [f32; 3] = [-1.0, -1.0, 1.0];
/// A tree and a ring, over TCP.
const USUAL: Costs = [[1.0, -1.0, 1.0], [1.0, -1.0, 1.0], NONE, NONE, NONE, NONE, NONE];
const USUAL_CHUNK: usize = 512 << 10;
const UNTOUCHED: Advice = Advice { costs: USUAL, channels: 0, chunk: USUAL_CHUNK };

fn with(algorithm: usize, row: [f32; 3], mut costs: Costs) -> Costs {
    costs[algorithm] = row;
    costs
}

#[derive(Debug, PartialEq)]
struct Advice {
    costs: Costs,
    channels: c_int,
    chunk: usize,
}

impl Advice {
    /// The algorithm and protocol that NCCL would take.
    fn choice(&self) -> (usize, usize) {
        let available = self.costs.as_flattened().iter().enumerate().filter(|it| *it.1 >= 0.0);
        let (index, _) = available.min_by(|a, b| a.1.total_cmp(b.1)).unwrap();
        (index / 3, index % 3)
    }
}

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

/// What the shipped library's tuner says to a job of so many ranks and hosts.
fn advised(job: (usize, usize), function: c_int, bytes: usize) -> Advice {
    advised_on(USUAL, job, function, bytes)
}

fn advised_on(
    costs: Costs,
    (ranks, hosts): (usize, usize),
    function: c_int,
    bytes: usize,
) -> Advice {
    let (mut context, mut advice) = (null_mut(), Advice { costs, ..UNTOUCHED });
    // SAFETY: that is the table's type, the places are valid, and the costs are seven rows of three.
    unsafe {
        let tuner = table::<Tuner>(c"ncclTunerPlugin_v6");
        (tuner.init)(&mut context, COMMUNICATOR, ranks, hosts, null(), null(), null());
        let costs = advice.costs.as_mut_ptr().cast();
        (tuner.advise)(context, function, bytes, 1, costs, 7, 3, 0, &mut advice.channels);
        let (algorithm, protocol) = advice.choice();
        let (algorithm, protocol) = (algorithm as c_int, protocol as c_int);
        let channels = if advice.channels == 0 { 4 } else { advice.channels };
        (tuner.size_chunk)(
            context,
            function,
            bytes,
            algorithm,
            protocol,
            channels,
            &mut advice.chunk,
        );
        (tuner.finalize)(context);
    }
    advice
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
        assert_ne!(advised((2, 2), ALL_REDUCE, 64 << 10), UNTOUCHED);
        // SAFETY: the test is alone in its process, and has no connection.
        unsafe { std::env::set_var("NCCL_PROTO", "^LL128") };
        assert_eq!(advised((2, 2), ALL_REDUCE, 64 << 10), UNTOUCHED);
    });
}

/// All that a rank is told, whichever `device` it has.
fn check_advice(device: &str) {
    assert_eq!(advised((4, 2), ALL_REDUCE, 64 << 10), UNTOUCHED);
    let _another = serve(COMMUNICATOR + 1);
    assert_eq!(advised((4, 2), ALL_REDUCE, 64 << 10), UNTOUCHED);
    let finalize = serve(COMMUNICATOR);
    assert_eq!(first_device(), device);
    for row in [[1.0; 3], ONLY_SIMPLE] {
        let costs = with(TREE, row, with(RING, row, USUAL));
        for function in [ALL_REDUCE, BROADCAST] {
            assert_eq!(advised_on(costs, (8, 8), function, 1 << 20), Advice { costs, ..UNTOUCHED });
        }
    }
    assert_eq!(advised((4, 1), ALL_REDUCE, 64 << 10), UNTOUCHED);
    assert_eq!(advised((4, 4), ALL_REDUCE, 64 << 20), UNTOUCHED);
    let plan = |bytes| {
        let advice = advised((4, 4), ALL_REDUCE, bytes);
        (advice.choice(), advice.channels)
    };
    let (tree_ll, ring_ll, ring) = ((TREE, LL), (RING, LL), (RING, SIMPLE));
    assert_eq!(
        [8, 32 << 10, 1 << 20, 2 << 20, 16 << 20].map(plan),
        [(tree_ll, 1), (ring_ll, 1), (ring, 1), (ring, 2), (ring, 0)]
    );
    let broadcast = advised_on(with(TREE, NONE, USUAL), (8, 8), BROADCAST, 1 << 20);
    assert_eq!((broadcast.choice(), broadcast.chunk), (ring, USUAL_CHUNK));
    finalize();
    assert_eq!(advised((4, 2), ALL_REDUCE, 64 << 10), UNTOUCHED);
}

#[test]
fn collnet_is_taken_only_where_it_wins_or_is_all_that_is_allowed() {
    isolated(|| {
        let _served = serve(COMMUNICATOR);
        let cheap = [-1.0, -1.0, 0.001];
        let offered = [COLLNET_DIRECT, COLLNET_CHAIN, NVLS]
            .into_iter()
            .fold(USUAL, |it, row| with(row, cheap, it));
        let algorithm = |costs, bytes| advised_on(costs, (4, 4), ALL_REDUCE, bytes).choice().0;
        let medium = advised_on(offered, (4, 4), ALL_REDUCE, 20_000);
        assert_eq!((medium.choice().0, medium.channels, medium.chunk), (COLLNET_CHAIN, 1, 20_480));
        assert_eq!(advised_on(offered, (8, 4), ALL_REDUCE, 20_000).choice().0, TREE);
        assert_eq!([4 << 20, 1 << 30].map(|bytes| algorithm(offered, bytes)), [RING, TREE]);
        assert_eq!(algorithm(with(RING, [0.5; 3], offered), 20_000), RING);
        assert_eq!(algorithm(with(COLLNET_CHAIN, cheap, [NONE; 7]), 1 << 30), COLLNET_CHAIN);
        // SAFETY: the test is alone in its process, and has no connection.
        unsafe { std::env::set_var("NCCL_PROTO", "Simple,LL") };
        assert_eq!(algorithm(offered, 20_000), TREE);
    });
}

#[test]
fn it_keeps_what_nccl_knows_better() {
    const NVLS_TREE: usize = 5;
    isolated(|| {
        let _served = serve(COMMUNICATOR);
        let advice = |costs| advised_on(costs, (32, 16), ALL_REDUCE, 16 << 20);
        assert_eq!(advice(USUAL).choice().0, RING);
        let unmodelled = with(NVLS_TREE, [-1.0, -1.0, 0.5], USUAL);
        assert_eq!(advice(unmodelled), Advice { costs: unmodelled, ..UNTOUCHED });
        let lossy_ring = with(RING, [512.0, -1.0, 512.0], USUAL);
        assert_eq!(advice(lossy_ring).choice().0, TREE);
    });
}

#[test]
fn it_is_offered_only_where_it_could_steer() {
    const PROBE: &str = "import ctypes, sys
library, context = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
find = ctypes.CDLL(None).dlsym
find.restype, find.argtypes = ctypes.c_void_p, [ctypes.c_void_p, ctypes.c_char_p]
def is_offered():
    [answer] = {bool(find(library._handle, b'ncclTunerPlugin_v%d' % v)) for v in (5, 6)}
    return answer
before = is_offered()
init = (ctypes.c_void_p * 2).in_dll(library, 'ncclNetPlugin_v12')[1]
assert ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 5)(init)(ctypes.byref(context), 1, 0, 0, 0) == 0
print(before, is_offered())";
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
fn slow_hosts_are_scaled_up_to_four_channels() {
    assert_eq!(speed_scale([10_000, 1000].into_iter()), 22);
    assert_eq!(speed_scale([400_000].into_iter()), 1);
}

/// Such as a split that shares its parent's resources.
#[test]
fn a_communicator_that_the_net_table_never_saw_is_kept_off_collnet() {
    let enabled = |test: &mut std::process::Command| _ = test.env("NCCL_COLLNET_ENABLE", "1");
    isolated_with(enabled, || {
        let _parent = serve(COMMUNICATOR + 1);
        let advice =
            advised_on(with(COLLNET_CHAIN, ONLY_SIMPLE, USUAL), (4, 4), ALL_REDUCE, 20_000);
        let costs = with(COLLNET_CHAIN, [-1.0, -1.0, LAST_RESORT], USUAL);
        assert_eq!(advice, Advice { costs, ..UNTOUCHED });
    });
}

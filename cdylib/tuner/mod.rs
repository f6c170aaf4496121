//! Corrects NCCL's choice of algorithm, protocol and channels for TCP. NCCL finds this tuner in the net
//! plugin's file whenever the user has no other.
//!
//! NCCL's cost model is fitted to RDMA, where a message is nearly free and so are LL's doubled
//! bytes. Over TCP the CPU pays for both, so [`model`] prices the choices anew. The tuner never
//! enables what NCCL or the user has ruled out.
//!
//! Ranks that are tuned differently hang, and one job may have hosts with RDMA and hosts without. So
//! the tuner never asks which transport this rank has. It goes by the settings, and by the table of
//! costs, which NCCL makes from the worst path of any rank.
//!
//! RCCL gets no table: the model is unmeasured there, and its v5 constants have another layout.
//!
//! There is no table for NCCL before 2.28, where a process can lose a net plugin's tuner when it
//! destroys a communicator, while its peers keep theirs.

mod model;

use model::{Call, Collective, Job, Plan, collnet_chunk};
use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;
use weft_core::Env;

const BROADCAST: c_int = 0;
const REDUCE: c_int = 1;
const ALL_GATHER: c_int = 2;
const REDUCE_SCATTER: c_int = 3;
const ALL_REDUCE: c_int = 4;
const TREE: usize = 0;
const RING: usize = 1;
const COLLNET_DIRECT: usize = 2;
const COLLNET_CHAIN: usize = 3;
/// Across hosts it needs CollNet.
const NVLS: usize = 4;
const PAT: usize = 6;
const LL: usize = 0;
const LL128: usize = 1;
const SIMPLE: usize = 2;

/// A cost that NCCL takes only if it has no other.
const LAST_RESORT: f32 = 1e30;
/// NCCL makes a ring 1,024 times dearer where it would lose precision in 8-bit floats. The tuner is
/// not told the type, so it leaves out whatever NCCL finds this much worse than its best.
const RULED_OUT: f32 = 200.0;
/// Above this size NCCL's choice has been as good as any other, unless it is CollNet.
const MODELLED_BYTES: usize = 16 << 20;
/// With no GPUDirect, a channel moves about 5 GB/s between the GPU and the host, so NCCL's usual
/// two hold back any fast link. It plans four from this speed.
const FOUR_CHANNELS_MBPS: u64 = 240_000;

/// Whether NCCL is to find the tuner. Unset until the transport has opened.
pub static IS_OFFERED: OnceLock<bool> = OnceLock::new();

/// The factor by which to scale the `speeds` of this host's interfaces, which keeps them in
/// proportion. Hosts may differ in it, since NCCL plans for the slowest.
pub fn speed_scale(speeds: impl Iterator<Item = u32>) -> u16 {
    let total: u64 = speeds.map(u64::from).sum();
    FOUR_CHANNELS_MBPS.div_ceil(total.max(1)).try_into().unwrap_or(u16::MAX)
}

fn collective_of(function: c_int) -> Option<Collective> {
    match function {
        BROADCAST | REDUCE => Some(Collective::Chain),
        ALL_GATHER => Some(Collective::AllGather),
        REDUCE_SCATTER => Some(Collective::ReduceScatter),
        ALL_REDUCE => Some(Collective::AllReduce),
        _ => None,
    }
}

fn plan_of(algorithm: usize, protocol: usize) -> Option<Plan> {
    match (algorithm, protocol) {
        (TREE, LL) => Some(Plan::TreeLl),
        (TREE, SIMPLE) => Some(Plan::TreeSimple),
        (RING, LL) => Some(Plan::RingLl),
        (RING, SIMPLE) => Some(Plan::RingSimple),
        (PAT, SIMPLE) => Some(Plan::Pat),
        (COLLNET_CHAIN, SIMPLE) => Some(Plan::CollNet),
        _ => None,
    }
}

/// NCCL's costs, with a row for each algorithm. A negative one marks a choice that is not available.
struct Table<'a> {
    costs: &'a mut [f32],
    protocols: usize,
}

impl Table<'_> {
    /// The algorithm, protocol and cost of each choice that is available.
    fn choices(&mut self) -> impl Iterator<Item = (usize, usize, &mut f32)> {
        let protocols = self.protocols;
        let available = self.costs.iter_mut().enumerate().filter(|(_, cost)| **cost >= 0.0);
        available.map(move |(index, cost)| (index / protocols, index % protocols, cost))
    }

    /// NCCL prices CollNet as if a switch did the reduction.
    fn avoid_collnet(&mut self) {
        let needs_collnet = |algorithm| matches!(algorithm, COLLNET_DIRECT | COLLNET_CHAIN | NVLS);
        self.choices().filter(|it| needs_collnet(it.0)).for_each(|it| *it.2 = LAST_RESORT);
    }

    /// Makes the model's best plan the cheapest, unless NCCL prefers one that the model lacks.
    fn choose(&mut self, call: &Call) -> Option<Plan> {
        let (algorithm, protocol, &mut least) = self.choices().min_by(|a, b| a.2.total_cmp(b.2))?;
        plan_of(algorithm, protocol)?;
        let candidates = self.choices().filter_map(|(algorithm, protocol, cost)| {
            let plan = plan_of(algorithm, protocol)?;
            let is_sound = match plan {
                // With several ranks a host, NCCL may not have connected the head of its chain.
                Plan::CollNet => call.job.ranks == call.job.hosts,
                _ => *cost <= RULED_OUT * least,
            };
            is_sound.then(|| (plan, call.cost(plan)))
        });
        let (best, time) = candidates.min_by(|a, b| a.1.total_cmp(&b.1))?;
        for (algorithm, protocol, cost) in self.choices() {
            *cost = if plan_of(algorithm, protocol) == Some(best) { time } else { LAST_RESORT };
        }
        Some(best)
    }

    /// Whether some rank may be on TCP.
    ///
    /// Left to itself, NCCL allows LL128 only if every rank has GPUDirect through a NIC close to its
    /// GPU, which a host on TCP never has. Without LL either, a list of protocols is in force, such as
    /// the env plugin's, and the table says nothing.
    fn may_cross_tcp(&mut self) -> bool {
        let mut is_allowed = |protocol| self.choices().any(|choice| choice.1 == protocol);
        is_allowed(LL) && !is_allowed(LL128)
    }
}

/// A communicator that may use Weft on several hosts. Any other has a null context.
struct Communicator {
    job: Job,
    /// Otherwise it is only kept off CollNet.
    is_modelled: bool,
}

type Context = *mut Communicator;
type Unused = *const c_void;

unsafe extern "C" fn init<const SETS_CHUNKS: bool>(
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
    // A split that shares its parent's resources inherits CollNet, and never tells the net table.
    let is_watched = hosts > 1 && ranks >= hosts && (is_ours || crate::collnet::is_offered());
    // A list of protocols hides what `may_cross_tcp` looks for. NCCL reads it now too, for each
    // communicator, whereas ranks may have opened the transport before and after it was set.
    let has_no_list = || std::env::var_os("NCCL_PROTO").is_none_or(|list| list.is_empty());
    let communicator = is_watched.then(|| Communicator {
        job: Job { ranks, hosts, sets_chunks: SETS_CHUNKS },
        is_modelled: is_ours && has_no_list(),
    });
    // SAFETY: NCCL passes a place for the context.
    unsafe { context.write(communicator.map_or(null_mut(), |it| Box::into_raw(it.into()))) };
    0
}

unsafe extern "C" fn advise(
    context: Context,
    function: c_int,
    bytes: usize,
    _batched: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    _registered: c_int,
    channels: *mut c_int,
) -> c_int {
    // SAFETY: the context is what `init` made, and `finalize` has not been called.
    let Some(communicator) = (unsafe { context.as_ref() }) else { return 0 };
    let protocols = protocols.max(0) as usize;
    // SAFETY: whatever its declared type, NCCL passes one array with a row for each algorithm.
    let costs =
        unsafe { std::slice::from_raw_parts_mut(costs, algorithms.max(0) as usize * protocols) };
    let mut table = Table { costs, protocols };
    table.avoid_collnet();
    if !communicator.is_modelled || !table.may_cross_tcp() {
        return 0;
    }
    let collective = collective_of(function).filter(|_| bytes <= MODELLED_BYTES);
    let call = collective.map(|collective| Call { job: communicator.job, collective, bytes });
    if let Some(limit) = call.and_then(|call| call.channels(table.choose(&call)?)) {
        // SAFETY: NCCL passes a place for the limit.
        unsafe { channels.write(limit as c_int) };
    }
    0
}

unsafe extern "C" fn size_chunk(
    context: Context,
    _function: c_int,
    bytes: usize,
    algorithm: c_int,
    protocol: c_int,
    channels: c_int,
    chunk: *mut usize,
) -> c_int {
    if !context.is_null() && plan_of(algorithm as usize, protocol as usize) == Some(Plan::CollNet) {
        // SAFETY: NCCL passes a place that holds its own size.
        unsafe { chunk.write(collnet_chunk(bytes, channels.max(1) as usize)) };
    }
    0
}

unsafe extern "C" fn finalize(context: Context) -> c_int {
    if !context.is_null() {
        // SAFETY: `init` made it from a box, and NCCL finalizes a context once.
        drop(unsafe { Box::from_raw(context) });
    }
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

type SizeChunk =
    unsafe extern "C" fn(Context, c_int, usize, c_int, c_int, c_int, *mut usize) -> c_int;

/// The table of v6. That of v5 ends before the last field.
#[repr(C)]
struct Tuner {
    name: *const c_char,
    init: Init,
    advise: Advise,
    finalize: unsafe extern "C" fn(Context) -> c_int,
    size_chunk: SizeChunk,
}

// SAFETY: its one data pointer is to a constant string.
unsafe impl Sync for Tuner {}

/// What `dlsym` finds. NCCL drops parts of its own model, such as the efficiency policy, as soon as
/// it has any tuner, so where the settings rule ours out it must not exist.
///
/// NCCL looks once, after the first communicator has chosen its network. If that was not ours, a
/// later one may still be, and ranks must agree on having a tuner whichever came first.
extern "C" fn offered_table<const SETS_CHUNKS: bool>() -> Option<&'static Tuner> {
    let could_be_wanted =
        || !crate::rccl::is_loaded() && weft_bundle::may_want_tuning(&Env::capture());
    let table = const {
        &Tuner { name: c"weft".as_ptr(), init: init::<SETS_CHUNKS>, advise, finalize, size_chunk }
    };
    IS_OFFERED.get().copied().unwrap_or_else(could_be_wanted).then_some(table)
}

/// Exports an indirect function: the dynamic loader calls it, and takes its result as the address
/// of the symbol.
macro_rules! export_table {
    ($symbol:literal, $resolver:ident, sets_chunks = $sets_chunks:literal) => {
        #[unsafe(export_name = $symbol)]
        #[unsafe(naked)]
        extern "C" fn $resolver() -> Option<&'static Tuner> {
            std::arch::naked_asm!(
                concat!(".type ", $symbol, ", %gnu_indirect_function"),
                #[cfg(target_arch = "x86_64")]
                "jmp {0}",
                #[cfg(target_arch = "aarch64")]
                "b {0}",
                sym offered_table::<$sets_chunks>,
            )
        }
    };
}

export_table!("ncclTunerPlugin_v5", resolve_v5, sets_chunks = false);
export_table!("ncclTunerPlugin_v6", resolve_v6, sets_chunks = true);

#[cfg(test)]
mod tests;

//! Real runs, with a thread for each rank, against a plain reference.

mod gpu;
mod reference;
mod stand_in;

use crate::schedule::Limits;
use crate::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use reference::{expected, inputs};
use stand_in::StandIn;
use std::thread;
use weft_core::fabric::Tuning;
use weft_core::{Device, Env};
use weft_engine::{Engine, Simulation};
use weft_sim::{Network, Rng, Sim};

/// A few kilobytes then reach every algorithm, and reuse every slot.
const TINY: Limits = Limits { small: 96, min_chunk: 16, max_chunk: 128, align: 16 };

pub fn collectives(operator: Operator, root: usize) -> [Operation; 6] {
    use Operation::*;
    let reduce = Reduce { operator, root };
    [AllReduce(operator), AllGather, ReduceScatter(operator), Broadcast { root }, reduce, AllToAll]
}

/// Runs `body` on each rank of a job over a simulated fabric with the device `nic`.
fn job<T: Send>(
    (ranks, limits, nic): (usize, Limits, &Device),
    body: impl Fn(Communicator) -> T + Sync,
) -> Vec<T> {
    let network = Network::instant();
    let rank = |launch| {
        // Messages over 64 bytes wait for their receivers.
        let fabric = Sim::new(&network, vec![nic.clone()], Tuning::new(64, 1 << 20));
        let engine = Engine::simulated(fabric, &Env::default(), Simulation::default()).unwrap();
        body(Communicator::with_limits(Box::new(engine), launch, limits).unwrap())
    };
    thread::scope(|scope| {
        let start = |launch| scope.spawn(|| rank(launch));
        let threads: Vec<_> = Launch::local(ranks).unwrap().into_iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[derive(Clone, Debug)]
struct Case {
    call: Call,
    in_place: bool,
    seed: u64,
}

impl Case {
    /// Lays out one rank's memory, has `run` work on it at two offsets, and checks all of it.
    fn check(&self, rank: usize, ranks: usize, run: impl FnOnce(&mut [u8], usize, usize)) {
        const GUARD: usize = 24;
        let Self { call, in_place, seed } = self;
        let inputs = inputs(call, ranks, *seed);
        let (input, output) = (&inputs[rank], expected(call, rank, &inputs));
        let apart = (0, input.len() + GUARD);
        let (input_at, output_at) = if *in_place { call.in_place_offsets(rank) } else { apart };
        let (input_at, output_at) = (GUARD + input_at, GUARD + output_at);
        let mut memory = vec![0xa5; (input_at + input.len()).max(output_at + output.len()) + GUARD];
        memory[input_at..][..input.len()].copy_from_slice(input);
        let mut wanted = memory.clone();
        wanted[output_at..][..output.len()].copy_from_slice(&output);
        run(&mut memory, input_at, output_at);
        assert!(memory == wanted, "rank {rank} of {ranks} is wrong after {self:?}");
    }
}

fn cases() -> impl Strategy<Value = (usize, Vec<Case>)> {
    (1..=9usize).prop_flat_map(|ranks| {
        let count = prop_oneof![0..=ranks, 0..40usize, 0..400 / ranks];
        let kinds = (0..6usize, 0..Operator::ALL.len(), 0..DataType::ALL.len());
        let case = (kinds, 0..ranks, count, any::<(bool, u64)>()).prop_map(
            |((which, operator, datatype), root, count, (in_place, seed))| {
                let operation = collectives(Operator::ALL[operator], root)[which];
                Case {
                    call: Call { operation, datatype: DataType::ALL[datatype], count },
                    in_place,
                    seed,
                }
            },
        );
        (Just(ranks), prop::collection::vec(case, 1..10))
    })
}

/// Runs the cases on memory that poses as a GPU's, and returns the last call's routes.
fn on_stand_in(ranks: usize, cases: &[Case], nic: &Device, exports: bool) -> Vec<Option<Route>> {
    job((ranks, TINY, nic), |communicator| {
        let mut device = StandIn::new(&TINY, nic.cuda || (nic.dmabuf && exports), exports);
        // It must be dropped before the device.
        let mut communicator = communicator;
        for case in cases {
            case.check(communicator.rank(), ranks, |memory, input, output| {
                let (start, core) = (device.disguise(memory.as_mut_ptr()), &mut communicator.core);
                let (input, output) = (start.wrapping_add(input), start.wrapping_add(output));
                let buffers = core.validate(&case.call, input, output).unwrap();
                // SAFETY: `check` made room for both buffers.
                unsafe { core.run(case.call, buffers, &mut device) }.unwrap();
                assert!(device.is_idle());
            });
        }
        communicator.route()
    })
}

fn nic(cuda: bool, dmabuf: bool) -> Device {
    let mut nic = Device::new("sim0");
    (nic.cuda, nic.dmabuf) = (cuda, dmabuf);
    nic
}

proptest! {
    #![proptest_config(Config {
        cases: 24,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    })]

    #[test]
    fn host_memory_matches_the_reference((ranks, cases) in cases()) {
        job((ranks, TINY, &nic(false, false)), |mut communicator| {
            for case in &cases {
                case.check(communicator.rank(), ranks, |memory, input, output| {
                    let start = memory.as_mut_ptr();
                    let (input, output) = (start.wrapping_add(input), start.wrapping_add(output));
                    // SAFETY: `check` made room for both buffers.
                    unsafe { communicator.run(case.call, input, output, Location::Host) }.unwrap();
                });
            }
        });
    }

    #[test]
    fn device_memory_matches_the_reference((ranks, cases) in cases(), direct: bool) {
        on_stand_in(ranks, &cases, &nic(direct, false), false);
    }
}

#[test]
fn device_memory_takes_the_most_direct_route_that_works() {
    let operation = Operation::AllReduce(Operator::Sum);
    let call = Call { operation, datatype: DataType::F32, count: 1000 };
    let cases = [Case { call, in_place: false, seed: 1 }];
    for (cuda, dmabuf, exports, route) in [
        (false, false, true, Route::Staged),
        (false, true, false, Route::Staged),
        (false, true, true, Route::DmaBuf),
        (true, true, true, Route::DmaBuf),
        (true, true, false, Route::Direct),
    ] {
        assert_eq!(on_stand_in(2, &cases, &nic(cuda, dmabuf), exports), [Some(route); 2]);
    }
}

#[test]
fn host_reductions_match_the_reference_on_any_bits() {
    for (how, left, right) in reference::awkward_reductions(&mut Rng(3), 1000) {
        let mut to = vec![0; left.len()];
        // SAFETY: all three have the same length.
        unsafe { reduce::reduce(how, to.as_mut_ptr(), left.as_ptr(), right.as_ptr(), to.len()) };
        assert!(to == reference::combine(how, &left, &right), "{how:?}");
    }
}

//! What a collective costs over TCP, in microseconds.
//!
//! The terms are constants, and not measurements of this host, because ranks that choose differently
//! hang. They were fitted on 2 to 8 hosts, and only their proportions matter. Where the network
//! adds latency, plans with few steps win up to larger sizes than the model says.

/// A step from one GPU to the next host's. Simple adds fences and a flag to poll to LL's.
const LL_LATENCY: f32 = 13.0;
const SIMPLE_LATENCY: f32 = 24.0;
/// In a ring every host sends while it receives.
const BOTH_WAYS: f32 = 1.0;
/// A step between two GPUs of one host.
const LOCAL_LATENCY: f32 = 3.0;
/// The proxy thread's time for one more message in a step.
const MESSAGE_COST: f32 = 5.0;
/// Bytes a microsecond. The proxy thread moves the first `SERIAL_BYTES` of a step, and workers
/// share the rest.
const SERIAL_RATE: f32 = 1200.0;
const SERIAL_BYTES: f32 = 32768.0;
const PARALLEL_RATE: f32 = 3500.0;
/// What one channel's copies between the GPU and the host add to a step.
const CHANNEL_RATE: f32 = 14_000.0;
/// The bytes of a call that NCCL has in one step at once. The rest follow in a pipeline.
const PIPELINE_BYTES: f32 = 2_097_152.0;
/// CollNet's one trip from the GPU to the host and back, and each round between hosts.
const COLLNET_LATENCY: f32 = 25.0;
const COLLNET_ROUND_LATENCY: f32 = 10.0;
/// Its copies on one channel, and its sums on one thread.
const COLLNET_RATE: f32 = 3000.0;

/// NCCL gives no channel less than this. Without `getChunkSize`, CollNet pads a call to it.
const CHANNEL_BYTES: usize = 32 << 10;
/// Up to this step, an all-gather is quicker on one channel than on four. It cannot be given two.
const ONE_CHANNEL_GATHER_STEP: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    /// A broadcast or a reduce, which passes along the ring once.
    Chain,
}

/// The algorithms and protocols that the model covers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plan {
    RingLl,
    RingSimple,
    TreeLl,
    TreeSimple,
    /// NCCL's parallel aggregated trees, which gather or scatter in log₂ n steps.
    Pat,
    CollNet,
}

/// What every rank of a communicator knows.
#[derive(Clone, Copy)]
pub struct Job {
    pub ranks: usize,
    pub hosts: usize,
    pub sets_chunks: bool,
}

#[derive(Clone, Copy)]
pub struct Call {
    pub job: Job,
    pub collective: Collective,
    /// The size of the larger buffer.
    pub bytes: usize,
}

fn transfer(bytes: f32) -> f32 {
    bytes.min(SERIAL_BYTES) / SERIAL_RATE + (bytes - SERIAL_BYTES).max(0.0) / PARALLEL_RATE
}

impl Job {
    fn ranks_a_host(self) -> usize {
        self.ranks.div_ceil(self.hosts)
    }

    fn levels(self) -> f32 {
        (self.hosts as f32).log2().ceil()
    }

    /// Through the GPUs of one host, and back.
    fn local_round_trip(self) -> f32 {
        2.0 * (self.ranks_a_host() - 1) as f32 * LOCAL_LATENCY
    }
}

impl Call {
    pub fn cost(&self, plan: Plan) -> f32 {
        let bytes = self.bytes as f32;
        match plan {
            // Half of LL's bytes are flags, and its messages are too short for workers.
            Plan::RingLl => self.ring(LL_LATENCY + BOTH_WAYS, |step| 2.0 * step / SERIAL_RATE),
            Plan::TreeLl => self.tree(LL_LATENCY, |step| 2.0 * step / SERIAL_RATE),
            // A ring sends each step in two slices, even if the second is empty.
            Plan::RingSimple if self.collective != Collective::Chain => {
                self.ring(SIMPLE_LATENCY + MESSAGE_COST, transfer)
            }
            Plan::RingSimple => self.ring(SIMPLE_LATENCY, transfer),
            Plan::TreeSimple => self.tree(SIMPLE_LATENCY, transfer),
            // Its messages are short too.
            Plan::Pat => {
                let moved = bytes - bytes / self.job.ranks as f32;
                self.job.levels() * (SIMPLE_LATENCY + MESSAGE_COST + BOTH_WAYS)
                    + moved / SERIAL_RATE
            }
            Plan::CollNet => self.collnet(),
        }
    }

    fn ring(&self, latency: f32, transfer: impl Fn(f32) -> f32) -> f32 {
        let Job { ranks, hosts, .. } = self.job;
        let between_hosts = hosts as f32 / ranks as f32;
        let step = between_hosts * latency + (1.0 - between_hosts) * LOCAL_LATENCY;
        let lap = (ranks - 1) as f32 * step;
        let shares = (ranks - 1) as f32 * transfer(self.bytes as f32 / ranks as f32);
        match self.collective {
            Collective::AllReduce => 2.0 * (lap + shares),
            Collective::AllGather | Collective::ReduceScatter => lap + shares,
            Collective::Chain => lap + self.pipeline((hosts - 1) as f32, 1.0, transfer),
        }
    }

    /// Up and down. A host has two children, so it sends everything twice.
    fn tree(&self, latency: f32, transfer: impl Fn(f32) -> f32) -> f32 {
        let steps = 2.0 * self.job.levels();
        steps * latency + self.job.local_round_trip() + self.pipeline(steps, 2.0, transfer)
    }

    /// The first bytes take all the `steps`, and the rest cross each link so many `times`.
    fn pipeline(&self, steps: f32, times: f32, transfer: impl Fn(f32) -> f32) -> f32 {
        let first = PIPELINE_BYTES.min(self.bytes as f32);
        steps * transfer(first) + times * transfer(self.bytes as f32 - first)
    }

    /// Its rounds exchange the whole, or halve it and then double it again.
    fn collnet(&self) -> f32 {
        let padded = self.bytes.max(1).next_multiple_of(CHANNEL_BYTES);
        let bytes = if self.job.sets_chunks { self.bytes } else { padded } as f32;
        let round = |bytes| COLLNET_ROUND_LATENCY + transfer(bytes);
        let whole = self.job.levels() * round(bytes);
        let halves = (1..=self.job.levels() as i32).map(|level| round(bytes / 2f32.powi(level)));
        let rounds = whole.min(2.0 * halves.sum::<f32>());
        COLLNET_LATENCY + bytes / COLLNET_RATE + rounds
    }

    /// The most channels that are worth their messages. `None` leaves the number to NCCL.
    pub fn channels(&self, plan: Plan) -> Option<usize> {
        let step = self.bytes / self.job.ranks;
        let for_each_nic = match (plan, self.collective) {
            // NCCL takes this number as it is, and may have no second channel.
            (Plan::CollNet | Plan::Pat, _) => return Some(1),
            (Plan::TreeLl | Plan::RingLl, _) => 1,
            // A chain, and so a tree, has one message in a step where a ring has two slices. It needs
            // two channels for each of a ring's, so that the GPU copies while the network sends.
            (Plan::TreeSimple, _) => 2 * ring_channels(2 * self.bytes),
            (_, Collective::Chain) => 2 * ring_channels(self.bytes),
            (_, Collective::AllGather) if step <= ONE_CHANNEL_GATHER_STEP => 1,
            (Plan::RingSimple, _) => ring_channels(step),
        };
        // Channels of one NIC share a proxy thread. Ranks may not differ, so the NICs are a guess.
        let nics = self.job.ranks_a_host().div_ceil(2);
        let channels = (for_each_nic * nics).min(self.bytes / CHANNEL_BYTES);
        // From 2.29, NCCL asks about a group of broadcasts as an all-gather, and then uses our number
        // even if it has fewer channels. For every other call it is only a limit.
        let is_safe = channels <= 1 || self.collective != Collective::AllGather;
        (for_each_nic <= 2 && is_safe).then_some(channels.max(1))
    }
}

/// What each of `channels` should move in one step of a CollNet call of so many `bytes`. NCCL passes
/// whole chunks, whatever they hold, and rounds them down to its grain of 512 bytes.
pub fn collnet_chunk(bytes: usize, channels: usize) -> usize {
    let share = bytes.div_ceil(channels).max(1);
    share.div_ceil(share.div_ceil(8 * CHANNEL_BYTES)).next_multiple_of(512)
}

/// A second channel costs a step two messages, and takes half of its copies. More only shorten the
/// workers' pieces, until the step no longer fits in two channels' pipelines.
fn ring_channels(step: usize) -> usize {
    match step as f32 {
        step if step / (2.0 * CHANNEL_RATE) <= 2.0 * MESSAGE_COST => 1,
        step if step < 2.0 * PIPELINE_BYTES => 2,
        _ => 4,
    }
}

#[cfg(test)]
mod tests {
    use super::Collective::*;
    use super::Plan::*;
    use super::*;

    const WITHOUT_COLLNET: &[Plan] = &[TreeLl, TreeSimple, RingLl, RingSimple];
    const WITH_COLLNET: &[Plan] = &[TreeLl, TreeSimple, RingLl, RingSimple, CollNet];

    fn call(collective: Collective, (ranks, hosts): (usize, usize), bytes: usize) -> Call {
        Call { job: Job { ranks, hosts, sets_chunks: true }, collective, bytes }
    }

    fn best(call: Call, plans: &[Plan]) -> Plan {
        *plans.iter().min_by(|&&a, &&b| call.cost(a).total_cmp(&call.cost(b))).unwrap()
    }

    #[test]
    fn more_hosts_keep_an_all_reduce_on_a_tree_up_to_larger_sizes() {
        let plans = |hosts| {
            [8, 8 << 10, 1 << 20, 16 << 20]
                .map(|bytes| best(call(AllReduce, (hosts, hosts), bytes), WITHOUT_COLLNET))
        };
        assert_eq!(plans(2), [TreeLl, RingLl, RingSimple, RingSimple]);
        assert_eq!(plans(8), [TreeLl, TreeLl, RingSimple, RingSimple]);
        assert_eq!(plans(64), [TreeLl, TreeLl, TreeSimple, RingSimple]);
        assert_eq!(plans(1024), [TreeLl, TreeLl, TreeSimple, TreeSimple]);
    }

    #[test]
    fn collnet_takes_medium_all_reduces_and_short_ones_only_if_they_are_not_padded() {
        let takes = |hosts, sets_chunks| {
            [8, 64 << 10, 1 << 20, 8 << 20].map(|bytes| {
                let job = Job { ranks: hosts, hosts, sets_chunks };
                best(Call { job, collective: AllReduce, bytes }, WITH_COLLNET) == CollNet
            })
        };
        assert_eq!(takes(2, true), [false, true, false, false]);
        assert_eq!(takes(4, true), [true, true, false, false]);
        assert_eq!(takes(8, true), [true, true, true, false]);
        assert_eq!(takes(8, false), [false, true, true, false]);
    }

    #[test]
    fn pat_takes_the_gathers_between_ll_and_a_ring_that_workers_share() {
        let plans = |hosts| {
            [8, 64 << 10, 4 << 20].map(|bytes| {
                best(call(AllGather, (hosts, hosts), bytes), &[RingLl, RingSimple, Pat])
            })
        };
        assert_eq!(plans(2), [RingLl, RingSimple, RingSimple]);
        assert_eq!(plans(4), [RingLl, Pat, RingSimple]);
        assert_eq!(plans(1024), [Pat; 3]);
    }

    #[test]
    fn a_larger_call_or_job_never_costs_less() {
        for collective in [AllReduce, AllGather, ReduceScatter, Chain] {
            for plan in [TreeLl, TreeSimple, RingLl, RingSimple, Pat, CollNet] {
                for (ranks_a_host, level) in [1, 8].into_iter().flat_map(|it| [(it, 1), (it, 9)]) {
                    let cost = |level: u32, shift: u32| {
                        call(collective, (ranks_a_host << level, 1 << level), 1 << shift).cost(plan)
                    };
                    for shift in 0..24 {
                        assert!(cost(level, shift) <= cost(level, shift + 1));
                        assert!(cost(level, shift) <= cost(level + 1, shift));
                    }
                }
            }
        }
    }

    #[test]
    fn channels_follow_the_step_and_an_all_gather_is_never_given_a_second() {
        let channels = |collective, job| {
            [200 << 10, 512 << 10, 2 << 20, 4 << 20, 8 << 20]
                .map(|bytes| call(collective, job, bytes).channels(RingSimple))
        };
        assert_eq!(channels(AllReduce, (2, 2)), [Some(1), Some(1), Some(2), Some(2), None]);
        assert_eq!(channels(AllReduce, (8, 8)), [Some(1), Some(1), Some(1), Some(2), Some(2)]);
        assert_eq!(channels(ReduceScatter, (16, 2)), [Some(4), Some(4), Some(4), Some(4), Some(8)]);
        assert_eq!(channels(AllGather, (2, 2)), [Some(1), Some(1), Some(1), None, None]);
        assert_eq!(channels(AllGather, (16, 2)), [None; 5]);
        assert_eq!(channels(Chain, (2, 2)), [Some(2), None, None, None, None]);
    }

    #[test]
    fn a_short_call_gets_no_more_channels_than_it_can_fill() {
        let channels = |collective, job| call(collective, job, 64 << 10).channels(RingSimple);
        assert_eq!(channels(ReduceScatter, (16, 2)), Some(2));
        assert_eq!(channels(Chain, (2, 2)), Some(2));
        for (collective, job) in [(AllReduce, (2, 2)), (AllReduce, (8, 8)), (AllGather, (2, 2))] {
            assert_eq!(channels(collective, job), Some(1));
        }
    }

    #[test]
    fn collnets_chunks_leave_little_padding() {
        for bytes in [1, 8, 513, 40_000, 256 << 10, (256 << 10) + 4, 1_000_000] {
            let chunk = collnet_chunk(bytes, 1);
            assert!(chunk.is_multiple_of(512) && (512..=256 << 10).contains(&chunk));
            assert!(bytes.next_multiple_of(chunk) - bytes < 512 * bytes.div_ceil(chunk));
        }
    }
}

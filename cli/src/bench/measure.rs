//! One target's connections for one round, and the loops that are timed on them.

use super::plan::{Plan, Traffic};
use super::ring::Ring;
use crate::exit::{Failure, Result};
use crate::peer::Channel;
use crate::watchdog;
use std::mem::ManuallyDrop;
use std::thread;
use std::time::{Duration, Instant};
use weft_core::transport::{Handle, MAX_RECEIVES, Receiver, Sender, Transport};
use weft_core::{DeviceId, Qos};

/// The most round trips that are kept for percentiles.
const MAX_TRIPS: usize = 1 << 24;
/// A long measurement is cut into batches of about this many seconds.
const LONGEST_BATCH: f64 = 1.0;

/// One pattern at one size in one round, as the leader saw it.
#[derive(Default)]
pub struct Sample {
    /// In both directions.
    pub messages: u64,
    pub seconds: f64,
    /// Of both processes.
    pub cpu_seconds: f64,
    pub wrong: u64,
    /// Half a round trip in microseconds: the median, the 99th percentile and the longest.
    pub latency: [f64; 3],
}

/// A connection each way.
struct Lane {
    outgoing: Ring<dyn Sender>,
    incoming: Ring<dyn Receiver>,
}

pub struct Session<'a> {
    plan: &'a Plan,
    lanes: Vec<Lane>,
    timeout: Duration,
    /// Counts the measurements, so that no two have the same contents.
    series: usize,
    trips: RoundTrips,
    /// The time to open one lane.
    pub connect_time: Duration,
}

#[derive(Default)]
struct RoundTrips {
    nanoseconds: Vec<f32>,
    longest: f32,
}

impl RoundTrips {
    fn add(&mut self, trip: Duration) {
        let trip = trip.as_nanos() as u64 as f32;
        self.longest = self.longest.max(trip);
        if self.nanoseconds.len() < MAX_TRIPS {
            self.nanoseconds.push(trip);
        }
    }

    fn take_latency(&mut self) -> [f64; 3] {
        let Self { nanoseconds: mut trips, longest } = std::mem::take(self);
        trips.sort_unstable_by(f32::total_cmp);
        let rank = |percent: usize| trips.get(trips.len() * percent / 100).copied().unwrap_or(0.0);
        [rank(50), rank(99), longest].map(|trip| f64::from(trip) / 2000.0)
    }
}

/// Yields the CPU when a pass moved nothing, as NCCL's proxy does, and notices a stall.
struct IdleWaiter<'a> {
    channel: &'a mut Channel,
    timeout: Duration,
    passes: u32,
    since: Option<Instant>,
}

impl<'a> IdleWaiter<'a> {
    fn new(channel: &'a mut Channel, timeout: Duration) -> Self {
        Self { channel, timeout, passes: 0, since: None }
    }

    #[inline]
    fn pass(&mut self, moved: bool) -> Result<()> {
        watchdog::feed();
        if moved {
            (self.passes, self.since) = (0, None);
            return Ok(());
        }
        thread::yield_now();
        self.passes = self.passes.wrapping_add(1);
        if self.passes.is_multiple_of(4096) { self.look_around() } else { Ok(()) }
    }

    #[cold]
    fn look_around(&mut self) -> Result<()> {
        self.channel.check()?;
        if self.since.get_or_insert_with(Instant::now).elapsed() > self.timeout {
            return Err(Failure::failed(format!(
                "nothing moved for {:?}; `weft check` tests the plugin, and `weft doctor` the path",
                self.timeout
            )));
        }
        Ok(())
    }
}

fn cpu_seconds() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

impl<'a> Session<'a> {
    pub fn open(
        transport: &dyn Transport,
        device: DeviceId,
        plan: &'a Plan,
        timeout: Duration,
        channel: &mut Channel,
    ) -> Result<Self> {
        let count = plan.connections;
        let (mut listeners, mut ours) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let (listener, handle) = transport.listen(device)?;
            listeners.push(Some(listener));
            ours.extend(handle);
        }
        let mut theirs: Vec<u8> = channel.exchange(&ours)?;
        if theirs.len() != ours.len() {
            return Err(Failure::failed("the other end sent the wrong number of handles"));
        }
        let handles: &mut [Handle] = theirs.as_chunks_mut().0;

        let start = Instant::now();
        let mut ends: ManuallyDrop<Vec<_>> =
            ManuallyDrop::new((0..count).map(|_| (None, None)).collect());
        let mut idler = IdleWaiter::new(channel, timeout);
        let mut open = 0;
        while open < 2 * count {
            let before = open;
            // As in NCCL, the connects come first, which some plugins' accepts wait for.
            for ((sender, _), handle) in ends.iter_mut().zip(&mut *handles) {
                if sender.is_none() {
                    *sender = transport.connect(device, handle, Qos::default())?;
                    open += usize::from(sender.is_some());
                }
            }
            for ((_, receiver), slot) in ends.iter_mut().zip(&mut listeners) {
                if let Some(listener) = slot
                    && let Some(accepted) = listener.accept()?
                {
                    (*receiver, *slot, open) = (Some(accepted), None, open + 1);
                }
            }
            idler.pass(open > before)?;
        }
        let connect_time = start.elapsed() / count as u32;

        let mut lanes = Vec::new();
        for (sender, receiver) in
            ManuallyDrop::into_inner(ends).into_iter().filter_map(|(s, r)| s.zip(r))
        {
            let len = plan.ring_bytes();
            lanes.push(Lane {
                outgoing: Ring::new(sender, len, plan.data)?,
                incoming: Ring::new(receiver, len, plan.data)?,
            });
        }
        Ok(Self { plan, lanes, timeout, series: 0, trips: RoundTrips::default(), connect_time })
    }

    pub fn close(self, channel: &mut Channel) -> Result<()> {
        channel.exchange(&())?;
        for lane in self.lanes {
            lane.outgoing.close()?;
            lane.incoming.close()?;
        }
        Ok(())
    }

    pub fn measure(
        &mut self,
        traffic: Traffic,
        bytes: usize,
        channel: &mut Channel,
    ) -> Result<Sample> {
        let (depth, wanted) = (self.plan.depth_at(bytes), self.plan.seconds);
        let lanes = if traffic == Traffic::PingPong { 1 } else { self.lanes.len() };
        let (sends, receives) = directions(traffic, channel.leads());
        for lane in &mut self.lanes[..lanes] {
            self.series += 1;
            let seed = |leader: bool| (2 * self.series + usize::from(leader)) * MAX_RECEIVES;
            // The direction that is not used is still reset, with one empty buffer.
            let shape = |used| if used { (bytes, depth) } else { (0, 1) };
            let ((out_bytes, out_depth), (in_bytes, in_depth)) = (shape(sends), shape(receives));
            lane.outgoing.prepare(out_bytes, out_depth, seed(channel.leads()));
            lane.incoming.prepare(in_bytes, in_depth, seed(!channel.leads()));
        }

        // Untimed batches grow until one is long enough to give a rate.
        let (mut sample, mut count, mut warm) = (Sample::default(), depth.max(2) as u64, false);
        while let Some(agreed) = channel.agree((sample.seconds < 0.9 * wanted).then_some(count))? {
            let (seconds, cpu_seconds) = self.batch(traffic, lanes, agreed, channel)?;
            if warm {
                let streams = if traffic == Traffic::OneWay { lanes } else { 2 * lanes };
                sample.messages += agreed.saturating_mul(streams as u64);
                sample.seconds += seconds;
                sample.cpu_seconds += cpu_seconds;
            } else {
                self.trips = RoundTrips::default();
                warm = seconds > (wanted / 16.0).min(0.05);
            }
            let next =
                if warm { (wanted - sample.seconds).min(LONGEST_BATCH) } else { 4.0 * seconds };
            count = ((agreed as f64 * next / seconds) as u64).max(depth.max(2) as u64);
        }
        let wrong = self.lanes[..lanes].iter_mut().map(|lane| lane.incoming.verify()).sum::<u64>();
        sample.wrong = wrong.saturating_add(channel.exchange(&wrong)?);
        sample.latency = self.trips.take_latency();
        Ok(sample)
    }

    /// Moves `count` more messages on each stream. Returns the time until both ends had finished,
    /// and the CPU time of both.
    fn batch(
        &mut self,
        traffic: Traffic,
        lanes: usize,
        count: u64,
        channel: &mut Channel,
    ) -> Result<(f64, f64)> {
        self.trips
            .nanoseconds
            .reserve((count as usize).min(MAX_TRIPS) * usize::from(traffic == Traffic::PingPong));
        channel.exchange(&())?;
        let (start, cpu_start, leads) = (Instant::now(), cpu_seconds(), channel.leads());
        let (lanes, mut idler) = (&mut self.lanes[..lanes], IdleWaiter::new(channel, self.timeout));
        match traffic {
            Traffic::PingPong => {
                ping_pong(&mut lanes[0], count, leads, &mut self.trips, &mut idler)?
            }
            _ => stream(lanes, count, directions(traffic, leads), &mut idler)?,
        }
        let cpu = cpu_seconds() - cpu_start;
        let their_cpu = channel.exchange(&cpu)?;
        Ok((start.elapsed().as_secs_f64(), cpu + their_cpu))
    }
}

/// Whether this end sends, and whether it receives.
fn directions(traffic: Traffic, leads: bool) -> (bool, bool) {
    if traffic == Traffic::OneWay { (leads, !leads) } else { (true, true) }
}

fn ping_pong(
    lane: &mut Lane,
    count: u64,
    leads: bool,
    trips: &mut RoundTrips,
    idler: &mut IdleWaiter<'_>,
) -> Result<()> {
    let Lane { outgoing, incoming } = lane;
    let goal = incoming.done.saturating_add(count);
    // The first trip includes the other end's waking, so it is not kept.
    let mut last_arrival = None;
    incoming.post(goal)?;
    while incoming.done < goal || outgoing.done < goal {
        let arrived = incoming.test()?;
        if arrived && leads {
            let now = Instant::now();
            if let Some(last) = last_arrival.replace(now) {
                trips.add(now - last);
            }
        }
        // The answer leaves before the buffer is posted again.
        let sent = outgoing.post((incoming.done + u64::from(leads)).min(goal))?;
        idler.pass(arrived | sent | incoming.post(goal)? | outgoing.test()?)?;
    }
    Ok(())
}

fn stream(
    lanes: &mut [Lane],
    count: u64,
    (sends, receives): (bool, bool),
    idler: &mut IdleWaiter<'_>,
) -> Result<()> {
    let send_goal = lanes[0].outgoing.done.saturating_add(if sends { count } else { 0 });
    let receive_goal = lanes[0].incoming.done.saturating_add(if receives { count } else { 0 });
    loop {
        let (mut moved, mut finished) = (false, true);
        for Lane { outgoing, incoming } in &mut *lanes {
            moved |= incoming.post(receive_goal)? | outgoing.post(send_goal)?;
            moved |= incoming.test()? | outgoing.test()?;
            finished &= outgoing.done == send_goal && incoming.done == receive_goal;
        }
        if finished {
            return Ok(());
        }
        idler.pass(moved)?;
    }
}

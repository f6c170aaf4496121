//! One rank's membership of a job.

use crate::call::{Call, DataType, Operation};
use crate::cuda::{Cuda, Gpu};
use crate::device::{Device, Host};
use crate::executor::{CallContext, Execution};
use crate::job::{Launch, Member, OR_FALLBACK};
use crate::mesh::{Mesh, Route};
use crate::schedule::{Limits, Schedule};
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};
use weft_core::transport::Transport;
use weft_core::{Context, Error, ErrorKind, Process, Result, error};

/// Idle polls before the first yield: about the time that a small message takes.
const SPINS: u32 = 16;
/// After this long with no step finished, the rank is waiting for a straggler. It then sleeps
/// between polls, and checks whether the job has failed.
const YIELD_TIME: Duration = Duration::from_millis(20);
const SLEEP_TIME: Duration = Duration::from_micros(100);

/// Where the buffers of a call live.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Location<'a> {
    /// In memory that the processor can reach.
    Host,
    /// On a GPU. The call waits for the work already on this `CUstream`, and runs its kernels
    /// there. Null is the default stream.
    Cuda(&'a Gpu, *mut c_void),
}

/// One rank of a job.
///
/// Every rank must make the same collective calls in the same order. A call returns when this
/// rank's part is done. After any error but a bad argument the job is over: every rank's calls
/// fail, with the same cause.
///
/// In a forked child its calls fail, and dropping it does nothing.
pub struct Communicator {
    pub(crate) core: ManuallyDrop<Core>,
    host: Host,
    cuda: Option<Cuda>,
    process: Process,
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: this is the field's last use. Its connections use the memory of `host` and
            // `cuda`, which are dropped later.
            unsafe { ManuallyDrop::drop(&mut self.core) };
        } else {
            // CUDA does not survive a fork.
            std::mem::forget(self.cuda.take());
        }
    }
}

const _: () = {
    const fn can_move_between_threads<T: Send>() {}
    can_move_between_threads::<Communicator>();
};

/// All but the devices.
pub(crate) struct Core {
    rank: usize,
    ranks: usize,
    limits: Limits,
    /// Taken for the length of a call, so that even a panic ends all access to its buffers.
    mesh: Option<Box<Mesh>>,
    member: Member,
    executions: Box<[Execution; 2]>,
    failure: Option<Error>,
    route: Option<Route>,
    device_name: String,
}

impl Communicator {
    /// Meets the other ranks. Where the transport can fuse devices, it uses them all as rails.
    pub fn new(transport: Box<dyn Transport>, launch: Launch) -> Result<Self> {
        Self::with_limits(transport, launch, Limits::DEFAULT)
    }

    pub(crate) fn with_limits(
        transport: Box<dyn Transport>,
        launch: Launch,
        limits: Limits,
    ) -> Result<Self> {
        let (rank, ranks) = (launch.rank(), launch.ranks());
        let names: Vec<_> =
            [transport.name()].into_iter().chain(transport.fallback_name()).collect();
        let name = names.join(OR_FALLBACK);
        let host = Host::new(&limits)?;
        let (mut mesh, ours) = Mesh::listen(transport, rank, ranks)?;
        let (member, theirs) = Member::join(launch, name, ours)?;
        mesh.set_peer_handles(rank, &theirs);
        let core = Core {
            rank,
            ranks,
            limits,
            device_name: mesh.device_name().to_owned(),
            mesh: Some(Box::new(mesh)),
            member,
            executions: Box::new([0, 1].map(Execution::new)),
            failure: None,
            route: None,
        };
        Ok(Self { core: ManuallyDrop::new(core), host, cuda: None, process: Process::current() })
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.core.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.core.ranks
    }

    /// The name of the network device in use.
    pub fn device_name(&self) -> &str {
        &self.core.device_name
    }

    /// How the last call's data reached the network, if any did.
    pub fn route(&self) -> Option<Route> {
        self.core.route
    }

    /// Returns once every rank has called it.
    pub fn barrier(&mut self) -> Result<()> {
        let call = Call { operation: Operation::Barrier, datatype: DataType::U8, count: 0 };
        // SAFETY: a barrier has no buffers.
        unsafe { self.run(call, std::ptr::null(), std::ptr::null_mut(), Location::Host) }
    }

    /// Runs any call on memory that the caller manages, such as a framework's tensors.
    ///
    /// The buffers are either apart, or in place as [`Call::in_place_offsets`] says.
    ///
    /// # Safety
    /// Until this returns, `input` must be readable and `output` writable at `location`, for the
    /// lengths that [`Call::lens`] gives, and nothing else may use them. A stream must be live.
    pub unsafe fn run(
        &mut self,
        call: Call,
        input: *const u8,
        output: *mut u8,
        location: Location<'_>,
    ) -> Result<()> {
        self.process.check()?;
        let buffers = self.core.validate(&call, input, output)?;
        let Location::Cuda(gpu, stream) = location else {
            // SAFETY: the caller keeps both host buffers valid and otherwise unused until this
            // returns. `self.host` is dropped after `self.core`.
            return unsafe { self.core.run(call, buffers, &mut self.host) };
        };
        let cuda = match &mut self.cuda {
            Some(cuda) => Ok(cuda),
            empty => Cuda::new(gpu, &self.core.limits).map(|cuda| empty.insert(cuda)),
        };
        // SAFETY: the caller keeps both GPU buffers and the stream valid until this returns. The
        // session outlasts its work.
        unsafe {
            match cuda.and_then(|cuda| cuda.begin(gpu, stream, &buffers, call.datatype)) {
                Ok(mut session) => self.core.run(call, buffers, &mut session),
                Err(cause) if cause.kind() == ErrorKind::Argument => Err(cause),
                // The others are in this call, and would pair it with this rank's next.
                Err(cause) => Err(self.core.end(&call, cause)),
            }
        }
    }
}

/// The addresses of a call's input and output.
pub(crate) type UserBuffers = [Range<usize>; 2];

impl Core {
    pub(crate) fn validate(
        &self,
        call: &Call,
        input: *const u8,
        output: *mut u8,
    ) -> Result<UserBuffers> {
        let (input_len, output_len) = call.lens(self.rank, self.ranks)?;
        let extent = |name: &str, start: usize, len: usize| match start.checked_add(len) {
            Some(end) if start != 0 || len == 0 => Ok(start..end),
            _ => Err(error!(Argument, "the {name} of {len} bytes cannot be at {start:#x}")),
        };
        let input = extent("input", input.expose_provenance(), input_len)?;
        let output = extent("output", output.expose_provenance(), output_len)?;
        let (input_at, output_at) = call.in_place_offsets(self.rank);
        let in_place = input.start.wrapping_sub(input_at) == output.start.wrapping_sub(output_at);
        let overlap = input.start.max(output.start) < input.end.min(output.end);
        if overlap && !(in_place && call.operation.is_collective()) {
            return Err(error!(
                Argument,
                "the input and output of {} overlap without being in place; keep them apart",
                call.label()
            ));
        }
        let to_itself = match call.operation {
            Operation::Send { to: peer } | Operation::Receive { from: peer } => peer == self.rank,
            Operation::SendReceive { to, from, received } => {
                (to == self.rank || from == self.rank) && (to, received) != (from, call.count)
            }
            _ => false,
        };
        if to_itself {
            return Err(error!(
                Argument,
                "rank {} can send to itself only in a call that also receives that message",
                self.rank
            ));
        }
        Ok([input, output])
    }

    /// # Safety
    /// As for [`Communicator::run`]. After a failure, the device may still be using the buffers.
    /// Its workspace must outlive `self`.
    pub(crate) unsafe fn run<D: Device>(
        &mut self,
        call: Call,
        [input, output]: UserBuffers,
        device: &mut D,
    ) -> Result<()> {
        let Some(mut mesh) = self.mesh.take() else {
            let cause = self.failure.clone().unwrap_or_else(|| error!(Internal, "it panicked"));
            return Err(cause).context(|| "an earlier call failed");
        };
        let collective = call.operation.is_collective();
        self.begin(call, input.start == output.start);
        let Self { rank, ranks, limits, .. } = *self;
        let (scratch, staging) = device.workspace();
        let (scratch, staging) =
            (scratch..scratch + limits.scratch(), staging..staging + limits.staging());
        let extents = [input, output, scratch, staging];
        let mut context = CallContext {
            rank,
            ranks,
            limits: &limits,
            mesh: &mut mesh,
            device,
            extents,
            route: None,
        };
        // SAFETY: the caller keeps its buffers and the device's workspace valid, and the mesh is
        // released or dropped before this returns.
        let driven = unsafe { self.drive(&mut context, collective) };
        self.route = context.route;
        if let Err(cause) = driven.and_then(|()| mesh.release()) {
            return Err(self.end(&call, cause));
        }
        self.member.collectives += u64::from(collective);
        self.mesh = Some(mesh);
        Ok(())
    }

    /// Ends the job, and returns the first cause that any rank gave.
    pub(crate) fn end(&mut self, call: &Call, cause: Error) -> Error {
        // Peers must hear the cause before they see this rank's connections close.
        let cause = self.member.fail(call.operation.is_collective(), cause);
        self.mesh = None;
        self.failure.insert(cause).clone()
    }

    fn begin(&mut self, call: Call, in_place: bool) {
        let (rank, ranks, limits) = (self.rank, self.ranks, self.limits);
        let mut begin = |execution: usize, operation, count, (rank, ranks)| {
            let call = Call { operation, count, ..call };
            self.executions[execution]
                .begin(call, Schedule::new(&call, rank, ranks, in_place, limits));
        };
        match call.operation {
            // A message to oneself is a copy, which is what a job of one rank does.
            Operation::SendReceive { to, .. } if to == rank => {
                begin(0, Operation::AllGather, call.count, (0, 1));
            }
            // Apart, so that neither waits for the other whatever the peers' order.
            Operation::SendReceive { to, from, received } => {
                begin(0, Operation::Send { to }, call.count, (rank, ranks));
                begin(1, Operation::Receive { from }, received, (rank, ranks));
            }
            operation => begin(0, operation, call.count, (rank, ranks)),
        }
    }

    /// # Safety
    /// As for [`Execution::advance`].
    unsafe fn drive<D: Device>(
        &mut self,
        context: &mut CallContext<'_, D>,
        collective: bool,
    ) -> Result<()> {
        let (mut idle_polls, mut idle_since) = (0u32, None);
        loop {
            let mut moved = false;
            for execution in &mut *self.executions {
                // SAFETY: the context's extents fit the call, and stay reserved for it until it
                // ends.
                moved |= unsafe { execution.advance(context) }?;
            }
            if self.executions.iter().all(Execution::is_done) {
                return Ok(());
            }
            if moved {
                (idle_polls, idle_since) = (0, None);
                continue;
            }
            if idle_polls < SPINS {
                idle_polls += 1;
                continue;
            }
            let idle = idle_since.get_or_insert_with(Instant::now).elapsed();
            if idle < YIELD_TIME {
                // Ranks may outnumber cores.
                thread::yield_now();
                continue;
            }
            let awaited =
                || self.executions.iter().find_map(Execution::awaited).unwrap_or_default();
            self.member.check(collective, idle, awaited)?;
            thread::sleep(SLEEP_TIME);
        }
    }
}

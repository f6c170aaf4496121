//! Runs a schedule over connections and a device. Nothing here waits.
//!
//! A message whose memory the network cannot reach becomes two steps: the message itself, in a
//! staging slot, and a copy. The window then overlaps copies, messages and reductions like any
//! other steps. The peer sees the same messages in both cases.

use crate::call::{Call, Label, Operator};
use crate::device::{Device, STAGING_SLOTS, Work, pointer};
use crate::mesh::{Direction, Mesh, Route};
use crate::reduce::Reduction;
use crate::schedule::{Limits, Message, Place, Schedule, Space, Step};
use crate::window::{SLOTS, Window};
use std::ops::Range;
use weft_core::transport::{Buffer, MAX_GROUP, Request};
use weft_core::{Context, MemoryKind, Result, error};

/// What the executions of one call share.
pub struct CallContext<'a, D> {
    pub rank: usize,
    pub ranks: usize,
    pub limits: &'a Limits,
    pub mesh: &'a mut Mesh,
    pub device: &'a mut D,
    /// The addresses of each [`Space`].
    pub extents: [Range<usize>; 4],
    /// The least direct route that any data has taken.
    pub route: Option<Route>,
}

impl<D: Device> CallContext<'_, D> {
    /// The registration of `space` with an open connection.
    fn region(
        &mut self,
        direction: Direction,
        space: Space,
    ) -> Result<(weft_core::transport::Region, Route)> {
        let extent = self.extents[space as usize].clone();
        // SAFETY: whoever advances an execution keeps the extents mapped.
        unsafe { self.mesh.region(direction, (space, extent), self.device) }
    }

    /// A connection that is still opening cannot register anything, so its first messages are
    /// staged. Labels are always written and read by the processor.
    fn route(&mut self, direction: Direction, message: &Message) -> Result<Route> {
        let reachable =
            !message.labelled && self.mesh.reaches(D::KIND) && self.mesh.open(direction)?;
        let direct = reachable.then(|| self.region(direction, message.place.space).ok()).flatten();
        Ok(direct.map_or(Route::Staged, |(_, route)| route))
    }

    fn buffer(&mut self, direction: Direction, message: &Message, len: usize) -> Result<Buffer> {
        let (region, _) = self.region(direction, message.place.space)?;
        Ok(Buffer { address: pointer(message.place.at), len, tag: 0, region: Some(region) })
    }
}

#[derive(Clone, Copy)]
enum Progress {
    Moving(Request),
    Flushing(Request),
    Working,
    Finished,
}

/// One schedule in progress. It keeps its allocations from call to call.
pub struct Execution {
    task: Option<(Call, Schedule, Label)>,
    next_stage: usize,
    /// The rest of the current stage, last step first.
    steps: Vec<Step>,
    window: Window,
    progress: [Progress; SLOTS],
    /// The messages staged so far: sent, and received.
    staged: [usize; 2],
    first_ticket: usize,
}

impl Execution {
    /// Executions that run together need different numbers, and must not both send or both receive.
    pub fn new(number: usize) -> Self {
        Self {
            task: None,
            next_stage: 0,
            steps: Vec::new(),
            window: Window::default(),
            progress: [Progress::Finished; _],
            staged: [0; 2],
            first_ticket: number * SLOTS,
        }
    }

    pub fn begin(&mut self, call: Call, schedule: Schedule) {
        (self.task, self.next_stage) = (Some((call, schedule, call.label())), 0);
        self.staged = [0; 2];
        self.window.clear();
    }

    pub fn is_done(&self) -> bool {
        self.task.is_none()
    }

    /// What its oldest step waits for, in words that follow "waited for".
    pub fn awaited(&self) -> Option<String> {
        let (_, _, label) = self.task?;
        Some(match self.window.step(self.window.slots().next()?) {
            Step::Send(message) | Step::Receive(message) => {
                format!("rank {} in {label}", message.peer)
            }
            _ => format!("its GPU in {label}"),
        })
    }

    /// Does what can be done now, and says whether that was anything.
    ///
    /// # Safety
    /// The context's extents must fit the call, and nothing else may use them until it is done or
    /// the mesh and the device have stopped.
    pub unsafe fn advance<D: Device>(&mut self, context: &mut CallContext<'_, D>) -> Result<bool> {
        let Some((call, schedule, label)) = self.task else { return Ok(false) };
        let exhausted = self.admit(&schedule, context)?;
        let mut moved = false;
        for slot in self.window.slots() {
            let is_long = self.window.step(slot).len() > context.limits.small;
            // SAFETY: the context's extents are reserved for this call, as both functions require.
            unsafe {
                if is_long && self.window.may_start(slot) {
                    moved |= self.post_receives(&call, &label, context)?;
                }
                moved |= self.try_start(slot, &call, &label, context)?;
            }
            moved |= self.try_finish(slot, &label, context)?;
        }
        if exhausted && self.window.len() == 0 {
            self.task = None;
        }
        Ok(moved)
    }

    /// Starts every receive that can start, and finishes the sends that may hold one up. A peer
    /// sends nothing until its receive is posted, so it would otherwise idle through our long step.
    ///
    /// # Safety
    /// As for [`advance`](Self::advance).
    unsafe fn post_receives<D: Device>(
        &mut self,
        call: &Call,
        label: &Label,
        context: &mut CallContext<'_, D>,
    ) -> Result<bool> {
        let mut moved = false;
        for slot in self.window.slots() {
            moved |= match self.window.step(slot) {
                Step::Send(_) => self.try_finish(slot, label, context)?,
                // SAFETY: the context's extents are reserved for this call.
                Step::Receive(_) => unsafe { self.try_start(slot, call, label, context) }?,
                _ => false,
            };
        }
        Ok(moved)
    }

    /// # Safety
    /// As for [`advance`](Self::advance).
    unsafe fn try_start<D: Device>(
        &mut self,
        slot: usize,
        call: &Call,
        label: &Label,
        context: &mut CallContext<'_, D>,
    ) -> Result<bool> {
        if !self.window.may_start(slot) {
            return Ok(false);
        }
        // SAFETY: the context's extents are reserved for this call, and the window keeps
        // conflicting steps apart.
        let started = unsafe { self.start(slot, call, label, context) };
        let started = started.context(|| attempt(context.rank, &self.window.step(slot)))?;
        let Some(progress) = started else { return Ok(false) };
        self.progress[slot] = progress;
        self.window.start(slot);
        Ok(true)
    }

    fn try_finish<D: Device>(
        &mut self,
        slot: usize,
        label: &Label,
        context: &mut CallContext<'_, D>,
    ) -> Result<bool> {
        let finished = self.window.may_finish(slot) && self.poll(slot, label, context)?;
        if finished {
            self.window.finish(slot);
        }
        Ok(finished)
    }

    /// Fills the window, and says whether the schedule has run out.
    fn admit<D: Device>(
        &mut self,
        schedule: &Schedule,
        context: &mut CallContext<'_, D>,
    ) -> Result<bool> {
        while self.window.len() + 2 <= SLOTS {
            let Some(step) = self.steps.pop() else {
                if self.next_stage == schedule.stages() {
                    return Ok(true);
                }
                // Later stages must wait for the opening, and preparing them would only delay it.
                if self.next_stage == 1 && self.window.len() > 0 {
                    break;
                }
                schedule.stage(self.next_stage, &mut self.steps);
                self.steps.reverse();
                self.next_stage += 1;
                continue;
            };
            let Some(step) = step.locate(|space| context.extents[space as usize].start) else {
                continue;
            };
            let (direction, message) = match step {
                Step::Send(message) => (Direction::To(message.peer), message),
                Step::Receive(message) => (Direction::From(message.peer), message),
                local => {
                    self.window.push(local);
                    continue;
                }
            };
            let route =
                context.route(direction, &message).context(|| attempt(context.rank, &step))?;
            context.route = context.route.max((message.len > 0).then_some(route));
            match route {
                Route::Staged => self.stage(direction, message, context),
                _ => self.window.push(step),
            }
        }
        Ok(false)
    }

    /// From here on, the place and length of a labelled message include its label.
    fn stage<D>(&mut self, direction: Direction, message: Message, context: &CallContext<'_, D>) {
        let half = usize::from(matches!(direction, Direction::From(_)));
        let slot = half * STAGING_SLOTS + self.staged[half] % STAGING_SLOTS;
        self.staged[half] += 1;
        let staging = context.extents[Space::Staging as usize].start;
        let place = Space::Staging.at(staging + slot * context.limits.staging_slot());
        let (label, len) = (if message.labelled { Label::LEN } else { 0 }, message.len);
        let staged = Message { place, len: label + len, ..message };
        let copy = |to: Place, from: Place| (len > 0).then_some(Step::Copy { to, from, len });
        let steps = match direction {
            Direction::To(_) => [copy(place.plus(label), message.place), Some(Step::Send(staged))],
            Direction::From(_) => {
                [Some(Step::Receive(staged)), copy(message.place, place.plus(label))]
            }
        };
        steps.into_iter().flatten().for_each(|step| self.window.push(step));
    }

    /// `None` means "not now".
    ///
    /// # Safety
    /// The step's memory must be valid and free of conflicting access until it finishes.
    unsafe fn start<D: Device>(
        &self,
        slot: usize,
        call: &Call,
        label: &Label,
        context: &mut CallContext<'_, D>,
    ) -> Result<Option<Progress>> {
        let work = match self.window.step(slot) {
            Step::Send(message) => {
                let direction = Direction::To(message.peer);
                if !context.mesh.open(direction)? {
                    return Ok(None);
                }
                let buffer = context.buffer(direction, &message, message.len)?;
                // SAFETY: the buffer stays valid and unwritten until the step finishes. A labelled
                // message is staged, so it is host memory.
                let request = unsafe {
                    if message.labelled {
                        buffer.address.cast::<[u8; Label::LEN]>().write(label.0);
                    }
                    context.mesh.sender(message.peer).send(&buffer)?
                };
                return Ok(request.map(Progress::Moving));
            }
            Step::Receive(message) => {
                let direction = Direction::From(message.peer);
                if !context.mesh.open(direction)? {
                    return Ok(None);
                }
                // A peer that disagrees may send more, and its label must still get here.
                let room =
                    if message.labelled { Label::LEN + context.limits.small } else { message.len };
                let buffer = context.buffer(direction, &message, room)?;
                // SAFETY: the buffer stays valid and unused until the step finishes. The extra room
                // lies within the staging slot, and only a peer that disagrees fills it, which
                // fails the call.
                let request = unsafe { context.mesh.receiver(message.peer).receive(&[buffer]) }?;
                return Ok(request.map(Progress::Moving));
            }
            Step::Copy { to, from, len } => Work::Copy { to, from, len },
            Step::Reduce { to, left, right, len, last } => {
                let operator = match call.operation.operator().expect("only reductions reduce") {
                    Operator::Average if !last => Operator::Sum,
                    operator => operator,
                };
                let how =
                    Reduction { datatype: call.datatype, operator, ranks: context.ranks as u32 };
                Work::Reduce { how, to, left, right, len }
            }
        };
        // SAFETY: the step's memory stays valid and free of conflicting access until it finishes.
        let finished = unsafe { context.device.start(self.first_ticket + slot, work) }?;
        Ok(Some(if finished { Progress::Finished } else { Progress::Working }))
    }

    /// Whether a step that has started has finished.
    fn poll<D: Device>(
        &mut self,
        slot: usize,
        label: &Label,
        context: &mut CallContext<'_, D>,
    ) -> Result<bool> {
        let (step, rank, mut sizes) = (self.window.step(slot), context.rank, [0; MAX_GROUP]);
        let tested = match (self.progress[slot], step) {
            (Progress::Finished, _) => return Ok(true),
            (Progress::Moving(request), Step::Send(message)) => context
                .mesh
                .sender(message.peer)
                .test(request, &mut sizes)
                .map(|done| done.is_some()),
            (Progress::Moving(request) | Progress::Flushing(request), Step::Receive(message)) => {
                let receiver = context.mesh.receiver(message.peer);
                receiver.test(request, &mut sizes).map(|done| done.is_some())
            }
            _ => context.device.has_finished(self.first_ticket + slot),
        };
        let done = tested.context(|| attempt(rank, &step))?;
        let (true, Progress::Moving(_), Step::Receive(message)) = (done, self.progress[slot], step)
        else {
            return Ok(done);
        };
        check(rank, label, &message, sizes[0])?;
        if D::KIND == MemoryKind::Host || message.place.space == Space::Staging {
            return Ok(true);
        }
        let buffer = context.buffer(Direction::From(message.peer), &message, message.len)?;
        // SAFETY: the step holds its memory until the flush is over too.
        let flush = unsafe { context.mesh.receiver(message.peer).flush(&[buffer]) };
        let flush = flush.context(|| attempt(rank, &step))?;
        self.progress[slot] = flush.map_or(Progress::Finished, Progress::Flushing);
        Ok(flush.is_none())
    }
}

/// Fails unless the `len` bytes that have arrived are the message that was expected.
fn check(rank: usize, ours: &Label, message: &Message, len: usize) -> Result<()> {
    let peer = message.peer;
    if message.labelled && len >= Label::LEN {
        // SAFETY: a labelled message lies in a staging slot, and has arrived.
        let theirs = Label(unsafe { pointer(message.place.at).cast::<[u8; Label::LEN]>().read() });
        if theirs != *ours {
            return Err(error!(
                Usage,
                "ranks disagree: rank {rank} called {ours}, but rank {peer} called {theirs}; \
                 make the same calls in the same order on every rank"
            ));
        }
    }
    if len != message.len {
        return Err(error!(
            Remote,
            "rank {rank} got {len} bytes from rank {peer} instead of {}; run `weft check` on the \
             transport",
            message.len
        ));
    }
    Ok(())
}

#[cold]
fn attempt(rank: usize, step: &Step) -> String {
    match step {
        Step::Send(message) => format!("rank {rank} cannot send to rank {}", message.peer),
        Step::Receive(message) => format!("rank {rank} cannot receive from rank {}", message.peer),
        _ => format!("the GPU of rank {rank} failed"),
    }
}

//! What every case uses: the subject, connections to itself, and waits with a deadline.
//!
//! Nothing here closes on drop. After a failure, a close could crash or hang and hide the cause.

use crate::traffic::Failure;
use crate::{Options, Source};
use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::panic::resume_unwind;
use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};
use weft_core::transport::{Handle, Listener, Receiver, Sender, Transport};
use weft_core::{Device, DeviceId, Error, Qos, error};
use weft_foreign::{CallQuirks, Foreign, Library};

/// Why a case ends early.
pub enum Stop {
    /// The subject did something wrong.
    Fault(String),
    /// A call failed.
    Error(Error),
    /// The case does not apply.
    Skip(&'static str),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Wrong(fault) => Self::Fault(fault),
            Failure::Call(error) => Self::Error(error),
        }
    }
}

pub type Checked<T = ()> = Result<T, Stop>;

/// Ends the case with a fault unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($format:tt)+) => {
        if !$condition {
            return Err($crate::rig::Stop::Fault(format!($($format)+)));
        }
    };
}
pub(crate) use ensure;

/// The subject, opened.
pub enum Net {
    Linked(ManuallyDrop<Box<dyn Transport>>),
    Plugin(ManuallyDrop<Foreign>),
}

impl Net {
    /// Whether NCCL opens it once for each communicator, and says when that ends.
    pub fn has_contexts(&self) -> bool {
        !matches!(self, Self::Plugin(plugin) if plugin.abi() < 11)
    }
}

impl Deref for Net {
    type Target = dyn Transport;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Linked(transport) => &***transport,
            Self::Plugin(plugin) => &**plugin,
        }
    }
}

/// Both ends of one connection.
pub struct Pair {
    pub sender: ManuallyDrop<Box<dyn Sender>>,
    pub receiver: ManuallyDrop<Box<dyn Receiver>>,
}

/// Closes one end.
pub fn close<T>(end: ManuallyDrop<T>) {
    drop(ManuallyDrop::into_inner(end));
}

/// A connection being set up.
pub struct PendingPair {
    listener: Option<ManuallyDrop<Box<dyn Listener>>>,
    /// Boxed because retries of `connect` get the same address, and offset because it can be odd.
    handle: Box<(u8, Handle)>,
    pub sender: Option<ManuallyDrop<Box<dyn Sender>>>,
    pub receiver: Option<ManuallyDrop<Box<dyn Receiver>>>,
}

impl PendingPair {
    fn new((listener, handle): (Box<dyn Listener>, Handle)) -> Self {
        let listener = Some(ManuallyDrop::new(listener));
        Self { listener, handle: Box::new((0, handle)), sender: None, receiver: None }
    }

    pub fn connect(&mut self, rig: &Rig<'_>, net: &Net) -> Checked {
        if self.sender.is_none() {
            let sender =
                net.connect(rig.options.send_device, &mut self.handle.1, Qos::default())?;
            self.sender = sender.map(ManuallyDrop::new);
        }
        Ok(())
    }

    /// Closes the listener as soon as it has accepted, as NCCL does.
    pub fn accept(&mut self) -> Checked {
        let Some(listener) = &mut self.listener else { return Ok(()) };
        if let Some(receiver) = listener.accept()? {
            self.receiver = Some(ManuallyDrop::new(receiver));
            self.close_listener();
        }
        Ok(())
    }

    pub fn close_listener(&mut self) {
        self.listener.take().into_iter().for_each(close);
    }

    fn ends(&self) -> usize {
        usize::from(self.sender.is_some()) + usize::from(self.receiver.is_some())
    }
}

pub struct Rig<'a> {
    source: &'a Source<'a>,
    pub options: Options,
    on_step: &'a dyn Fn(&str),
    last_step: Rc<RefCell<String>>,
}

impl<'a> Rig<'a> {
    pub fn new(source: &'a Source<'a>, options: Options, on_step: &'a dyn Fn(&str)) -> Self {
        Self { source, options, on_step, last_step: Rc::default() }
    }

    /// The same rig, listening on another device.
    pub fn receiving_on(&self, receive_device: DeviceId) -> Self {
        let options = Options { receive_device, ..self.options };
        Self { options, last_step: self.last_step.clone(), ..*self }
    }

    /// Says what comes next, so that an error, a crash or a hang can be placed.
    pub fn step(&self, step: impl Into<String>) {
        let step = step.into();
        (self.on_step)(&step);
        self.last_step.replace(step);
    }

    pub fn last_step(&self) -> String {
        self.last_step.borrow().clone()
    }

    /// `bytes`, or the most that the options allow.
    pub fn size(&self, bytes: usize) -> usize {
        bytes.min(self.options.max_bytes)
    }

    /// How long to watch for something that must not happen.
    pub fn moment(&self) -> Duration {
        self.options.timeout / 50
    }

    /// Repeats `advance` until the count that it returns reaches `goal`. Each rise in the count
    /// renews the deadline.
    pub fn until(&self, goal: usize, mut advance: impl FnMut() -> Checked<usize>) -> Checked {
        let (mut reached, mut since, mut announced) = (0, Instant::now(), Instant::now());
        loop {
            let count = advance()?;
            if count >= goal {
                return Ok(());
            }
            if count > reached {
                (reached, since) = (count, Instant::now());
                if announced.elapsed() > self.moment() {
                    (self.on_step)(&self.last_step());
                    announced = since;
                }
            }
            let timeout = self.options.timeout;
            ensure!(since.elapsed() < timeout, "stuck for {timeout:?} while {}", self.last_step());
            thread::yield_now();
        }
    }

    /// Repeats `action` for a [`moment`](Self::moment).
    pub fn linger(&self, mut action: impl FnMut() -> Checked) -> Checked {
        let start = Instant::now();
        while start.elapsed() < self.moment() {
            action()?;
            thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    }

    pub fn open(&self) -> Checked<Net> {
        let Source::Linked(open) = self.source else {
            return self.start(&self.library()?, CallQuirks::default());
        };
        self.step("opening the transport");
        Ok(Net::Linked(ManuallyDrop::new(open()?)))
    }

    /// Opens the plugin's file, or skips the case if the subject has none.
    pub fn library(&self) -> Checked<Library> {
        let Source::Plugin { name, .. } = self.source else {
            return Err(Stop::Skip("it checks the C interface, and no plugin file was given"));
        };
        self.step("loading the library");
        // SAFETY: whoever made the subject trusts the plugin.
        Ok(unsafe { Library::open(name) }?)
    }

    pub fn start(&self, library: &Library, quirks: CallQuirks) -> Checked<Net> {
        let abi = if let Source::Plugin { abi, .. } = self.source { *abi } else { None };
        self.step("calling init and getProperties");
        // SAFETY: `Subject::plugin` requires that the plugin's code may run in this process.
        Ok(Net::Plugin(ManuallyDrop::new(unsafe { Foreign::start(library, abi, quirks) }?)))
    }

    /// Closes the subject, and fails if any close before it did.
    pub fn finish(&self, net: Net) -> Checked {
        self.step("closing everything");
        match net {
            Net::Linked(transport) => ManuallyDrop::into_inner(transport).settle(),
            Net::Plugin(plugin) => ManuallyDrop::into_inner(plugin).finish()?,
        }
        Ok(())
    }

    /// The device that receives.
    pub fn device(&self, net: &Net) -> Checked<Device> {
        let index = self.options.receive_device;
        let device = net.devices().into_iter().nth(index);
        Ok(device.ok_or_else(|| error!(Argument, "there is no device {index}"))?)
    }

    pub fn listen(&self, net: &Net) -> Checked<PendingPair> {
        self.step("calling listen");
        Ok(PendingPair::new(net.listen(self.options.receive_device)?))
    }

    /// Finishes all of `pending_pairs` together, accepting them in the opposite order.
    pub fn meet(&self, net: &Net, mut pending_pairs: Vec<PendingPair>) -> Checked<Vec<Pair>> {
        self.step("calling connect and accept in turn");
        self.until(2 * pending_pairs.len(), || {
            pending_pairs.iter_mut().try_for_each(|pending| pending.connect(self, net))?;
            pending_pairs.iter_mut().rev().try_for_each(PendingPair::accept)?;
            Ok(pending_pairs.iter().map(PendingPair::ends).sum())
        })?;
        let pair = |met: PendingPair| Some(Pair { sender: met.sender?, receiver: met.receiver? });
        Ok(pending_pairs.into_iter().filter_map(pair).collect())
    }

    pub fn pairs(&self, net: &Net, count: usize) -> Checked<Vec<Pair>> {
        let pending_pairs = (0..count).map(|_| self.listen(net)).collect::<Checked<_>>()?;
        self.meet(net, pending_pairs)
    }

    pub fn pair(&self, net: &Net) -> Checked<Pair> {
        Ok(self.pairs(net, 1)?.remove(0))
    }

    /// A connection whose receiver belongs to another communicator, with that communicator's
    /// context if it has one. Plugins keep one endpoint for each context or for each thread, and
    /// an abort may take down all of it.
    pub fn pair_apart(&self, net: &Net) -> Checked<(Pair, Option<Net>)> {
        let has_own = matches!(net, Net::Plugin(_)) && net.has_contexts();
        let other = has_own.then(|| self.open()).transpose()?;
        let (listens, device) = (other.as_ref().unwrap_or(net), self.options.receive_device);
        self.step("calling listen");
        let listening = thread::scope(|scope| scope.spawn(|| listens.listen(device)).join());
        let pending = PendingPair::new(listening.unwrap_or_else(|panic| resume_unwind(panic))?);
        Ok((self.meet(net, vec![pending])?.remove(0), other))
    }

    pub fn close(&self, pair: Pair) {
        self.step("closing a connection");
        close(pair.sender);
        close(pair.receiver);
    }

    /// Runs `body` on one connection, then closes it and `net`.
    pub fn on_pair(&self, net: Net, body: impl FnOnce(&Net, &Pair) -> Checked) -> Checked {
        let pair = self.pair(&net)?;
        body(&net, &pair)?;
        self.close(pair);
        self.finish(net)
    }
}

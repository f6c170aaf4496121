//! This host's interfaces for out-of-band channels.

use crate::channel::Channel;
use std::collections::HashMap;
use std::sync::Mutex;
use weft_core::fabric::{Address, Fabric, Reach};
use weft_core::{Context, Device, DeviceId, Env, Qos, Report, Result, Verdict, lock};
use weft_tcp::Tcp;

/// Beyond this many peers, [`Network::answered_at`] starts afresh.
const REMEMBERED_PEERS: usize = 1 << 16;

/// Opens channels as links of the fabric `F`.
pub struct Network<F: Fabric = Tcp> {
    pub(crate) fabric: F,
    /// By a listener's first address, the other one at which it last answered.
    answered_at: Mutex<HashMap<Address, Address>>,
}

impl Network<Tcp> {
    /// Chooses interfaces as the TCP transport does, for the transport named `owner`. Of TCP's
    /// findings, only the warnings reach `report`.
    pub fn open(owner: &str, env: &Env, report: &mut Report) -> Result<Self> {
        let mut findings = Report::default();
        let tcp = Tcp::open_control_only(env, &mut findings)
            .context(|| format!("{owner} opens its links over TCP"))?;
        for warning in findings.findings().iter().filter(|it| it.verdict == Verdict::Warning) {
            report.add(warning.verdict, &warning.subject, &warning.reason).remedy =
                warning.remedy.clone();
        }
        Ok(Self::new(tcp))
    }
}

impl<F: Fabric> Network<F> {
    /// Uses a fabric that is open already.
    pub fn new(fabric: F) -> Self {
        Self { fabric, answered_at: Mutex::default() }
    }

    /// Notes in `report` which interfaces the transport named `owner` opens its links over.
    pub fn report_interfaces(&self, owner: &str, report: &mut Report) {
        let names: Vec<_> = self.interfaces().iter().map(|it| it.name.as_str()).collect();
        report.add(Verdict::Note, owner, format!("links are opened over {}", names.join(", ")));
    }

    /// The usable interfaces. There is at least one.
    pub fn interfaces(&self) -> &[Device] {
        self.fabric.devices()
    }

    /// The interface with this name, if it is usable.
    pub fn find_interface(&self, name: &str) -> Option<DeviceId> {
        self.interfaces().iter().position(|interface| interface.name == name)
    }

    /// How well `interface` reaches the listener at `address`.
    pub fn reach(&self, interface: DeviceId, address: &Address) -> Reach {
        self.fabric.reach(interface, address)
    }

    /// `address` as a person would write it.
    pub fn describe(&self, address: &Address) -> String {
        self.fabric.describe(address)
    }

    /// Starts opening a channel to one address. [`RacingDial`](crate::RacingDial) tries several.
    pub fn dial(&self, interface: DeviceId, address: &Address, qos: Qos) -> Result<F::Dial> {
        self.fabric.dial(interface, address, qos)
    }

    /// The channel, once it is open.
    pub fn poll_dial(&self, dial: &mut F::Dial) -> Result<Option<Channel<F>>> {
        Ok(self.fabric.poll_dial(dial)?.map(Channel))
    }

    /// Where the listener whose first address is `first` last answered, or else `first`.
    pub(crate) fn last_working_address(&self, first: &Address) -> Address {
        lock(&self.answered_at).get(first).unwrap_or(first).clone()
    }

    pub(crate) fn record_working_address(&self, first: &Address, answered: Address) {
        let mut answered_at = lock(&self.answered_at);
        if answered_at.len() == REMEMBERED_PEERS {
            answered_at.clear();
        }
        if answered == *first {
            answered_at.remove(first);
        } else {
            answered_at.insert(first.clone(), answered);
        }
    }
}

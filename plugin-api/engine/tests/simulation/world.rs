//! Two hosts, their network and their clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use weft_core::fabric::Tuning;
use weft_core::transport::{Buffer, Connection, Receiver, Request, Sender, Transport};
use weft_core::{Device, Env, Qos, Result};
use weft_engine::{Engine, Simulation};
use weft_sim::{Network, Sim};

pub struct World {
    pub network: Network,
    /// The sending host, then the receiving one.
    pub hosts: Vec<Engine<Sim>>,
    clock: Arc<AtomicU64>,
}

pub fn devices(count: usize) -> Vec<Device> {
    (0..count).map(|index| Device::new(format!("sim{index}"))).collect()
}

pub fn buffer(memory: &mut [u8], tag: i32) -> Buffer {
    Buffer { address: memory.as_mut_ptr(), len: memory.len(), tag, region: None }
}

impl World {
    pub fn new(
        network: Network,
        devices: [Vec<Device>; 2],
        tuning: Tuning,
        first_sequence: u64,
    ) -> Self {
        let clock = Arc::new(AtomicU64::new(0));
        let host = |devices| {
            let simulation = Simulation { clock: Some(Arc::clone(&clock)), first_sequence };
            Engine::simulated(Sim::new(&network, devices, tuning), &Env::default(), simulation)
                .unwrap()
        };
        Self { hosts: devices.map(host).into(), network, clock }
    }

    pub fn wait(&self, micros: u64) {
        self.clock.fetch_add(micros, Relaxed);
    }

    pub fn seconds(&self) -> f64 {
        self.clock.load(Relaxed) as f64 / 1e6
    }

    /// Ten milliseconds in which everything gets a turn.
    pub fn idle(&self) {
        self.wait(10_000);
        (0..8).for_each(|_| self.network.step());
        self.hosts.iter().for_each(Engine::tick);
    }

    /// Idles until `attempt` gives a value or an error.
    pub fn until<T>(&self, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        for _ in 0..100_000 {
            if let Some(value) = attempt()? {
                return Ok(value);
            }
            self.idle();
        }
        panic!("nothing happened in 1000 simulated seconds");
    }

    /// The first size of a request, once it is done.
    pub fn finish(&self, end: &dyn Connection, request: Request) -> Result<usize> {
        let mut sizes = [0; _];
        self.until(|| end.test(request, &mut sizes)).map(|_| sizes[0])
    }

    /// Connects device 0 to device 0, calling `meanwhile` between attempts.
    pub fn connect(
        &self,
        mut meanwhile: impl FnMut(),
    ) -> Result<(Box<dyn Sender>, Box<dyn Receiver>)> {
        let (mut listener, mut handle) = self.hosts[1].listen(0)?;
        let sender = self.until(|| {
            meanwhile();
            self.hosts[0].connect(0, &mut handle, Qos::default())
        })?;
        Ok((sender, self.until(|| listener.accept())?))
    }
}

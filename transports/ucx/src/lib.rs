//! Weft over UCX: one UCP context and worker for each device, shared by all links. Puts are
//! tagged messages between mapped buffers. Notes are active messages, or over TCP tagged ones too.

mod api;
mod changes;
mod context;
mod devices;
mod mapping;
mod port;
#[rustfmt::skip]
mod sys;
mod tray;

use api::Ucp;
use changes::Change;
use context::Context;
use devices::GpuRegistration;
use port::{Carrier, UcxPort};
use std::cell::OnceCell;
use std::path::PathBuf;
use std::time::Duration;
use weft_core::settings::{Bytes, Declaration, Protocols};
use weft_core::{Context as _, Device, DeviceId, Env, Report, Result, settings};
use weft_cuda::Driver;
use weft_mux::gpu::{self, Path};
use weft_mux::{Mux, Plan, Stack, Transfer};

/// The UCX fabric.
pub type Ucx = Mux<Contexts>;

settings! {
    struct Settings {
        /// The directory under which UCX is installed. Unset, the dynamic loader finds it.
        prefix: Option<PathBuf> = ("WEFT_UCX_PREFIX", ""),
        /// Messages up to this size are copied and sent at once, with no wait for the receiver.
        eager_limit: Bytes<0, 65536> = ("WEFT_UCX_EAGER_LIMIT", "8KiB"),
        /// How long a running peer may go unheard before its path counts as dead and traffic moves
        /// to another.
        patience: Duration = ("WEFT_UCX_PATIENCE", "2.5s"),
    }
}

/// How to open a context for each device.
pub struct Contexts {
    ucp: Ucp,
    devices: Vec<Setup>,
}

struct Setup {
    name: String,
    changes: Vec<Change>,
    carrier: Carrier,
    reaches_gpu: bool,
}

impl Stack for Contexts {
    const NAME: &'static str = "ucx";
    const SETTINGS: &'static [Declaration] = Settings::DECLARED;

    type Port = UcxPort;

    fn discover(env: &Env, interfaces: &[Device], report: &mut Report) -> Result<(Self, Plan)> {
        let settings = Settings::read(env)?;
        let (version, ucp, uct) = api::load(settings.prefix.as_deref(), report)?;
        let survey = Context::open(ucp, &[], false)
            .context(|| "UCX cannot start (`ucx_info -d` lists its devices and transports)")?;
        let (mut devices, mut contexts) = (Vec::new(), Vec::new());
        let resources = survey.resources()?;
        let chosen = devices::choose(&resources, env, interfaces, report)?;
        let dialect = changes::dialect(chosen.iter().any(|(_, card)| card.is_none()), env);
        let mapping_cards = OnceCell::new();
        let registers = |(uct, card): (_, &String)| match devices::gpu_registration(uct, card) {
            GpuRegistration::None => false,
            GpuRegistration::PeerMemory => true,
            GpuRegistration::DmaBuf => mapping_cards
                .get_or_init(|| devices::cards_that_map_gpu_memory(&survey, &resources))
                .as_ref()
                .is_ok_and(|cards| cards.contains(card)),
        };
        for (mut device, card) in chosen {
            let path = if !survey.knows_cuda() {
                Path::None("this UCX has no CUDA support, or UCX_TLS leaves it out".into())
            } else if let Err(error) = Driver::probe() {
                Path::None(error.to_string())
            } else if changes::allows_zero_copy(env)
                && uct.as_ref().zip(card.as_ref()).is_some_and(registers)
            {
                // UCX may split a message anywhere.
                Path::Direct { whole_lines: false }
            } else {
                Path::Copied
            };
            device.cuda = gpu::may_claim(&device.name, &path, env, report);
            let (changes, carrier) = match card {
                None => (changes::for_tcp(version, env), Carrier::TaggedMessages),
                Some(_) if device.cuda => (changes::ZERO_COPY.into(), Carrier::ActiveMessages),
                Some(_) => (Vec::new(), Carrier::ActiveMessages),
            };
            contexts.push(Setup {
                name: device.name.clone(),
                changes,
                carrier,
                reaches_gpu: device.cuda,
            });
            devices.push(device);
        }
        let plan = Plan {
            devices,
            dialect,
            transfer: Transfer::Tagged,
            eager_limit: settings.eager_limit.0,
            patience: settings.patience,
            signals_writes: false,
            polled_bytes: Protocols::longest_polled_receive(env),
        };
        Ok((Self { ucp, devices: contexts }, plan))
    }

    fn open_port(&self, device: DeviceId) -> Result<UcxPort> {
        let Setup { name, changes, carrier, reaches_gpu } = &self.devices[device];
        let changes = [&[(c"NET_DEVICES", name.as_str())], &changes[..]].concat();
        UcxPort::open(Context::open(self.ucp, &changes, *reaches_gpu)?, *carrier)
    }
}

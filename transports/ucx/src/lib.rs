//! Weft over UCX: one UCP context and worker for each device, shared by all links. Puts are
//! tagged messages between mapped buffers. Notes are active messages, or over TCP tagged ones too.

mod api;
mod callbacks;
mod config;
mod context;
mod devices;
mod mapping;
mod worker;
#[rustfmt::skip]
mod sys;

use api::Ucp;
use config::Override;
use context::Context;
use devices::GpuRegistration;
use std::cell::OnceCell;
use std::path::PathBuf;
use std::time::Duration;
use weft_core::settings::{Bytes, Declaration, Protocols};
use weft_core::{Context as _, Device, DeviceId, Env, Report, Result, settings};
use weft_cuda::Driver;
use weft_mux::gpu::{self, GpuPath};
use weft_mux::{Mux, Plan, Provider, Transfer};
use weft_oob::{Network, Tcp};
use worker::{Carrier, UcxWorker};

/// The UCX fabric.
pub type Ucx = Mux<UcxProvider>;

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
pub struct UcxProvider {
    ucp: Ucp,
    devices: Vec<Setup>,
}

struct Setup {
    name: String,
    overrides: Vec<Override>,
    carrier: Carrier,
    reaches_gpu: bool,
}

impl Provider for UcxProvider {
    const NAME: &'static str = "ucx";
    const SETTINGS: &'static [Declaration] = Settings::DECLARED;

    type OobFabric = Tcp;
    type Endpoint = UcxWorker;

    fn open_oob(env: &Env, report: &mut Report) -> Result<Network> {
        Network::open(Self::NAME, env, report)
    }

    fn discover(env: &Env, interfaces: &[Device], report: &mut Report) -> Result<(Self, Plan)> {
        let settings = Settings::read(env)?;
        let (version, ucp, uct) = api::load(settings.prefix.as_deref(), report)?;
        let survey = Context::open(ucp, &[], false)
            .context(|| "UCX cannot start (`ucx_info -d` lists its devices and transports)")?;
        let (mut devices, mut contexts) = (Vec::new(), Vec::new());
        let resources = survey.resources()?;
        let chosen = devices::choose(&resources, env, interfaces, report)?;
        let compat_id = config::compat_id(chosen.iter().any(|(_, card)| card.is_none()), env);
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
                GpuPath::None("this UCX has no CUDA support, or UCX_TLS leaves it out".into())
            } else if let Err(error) = Driver::probe() {
                GpuPath::None(error.to_string())
            } else if config::allows_zero_copy(env)
                && uct.as_ref().zip(card.as_ref()).is_some_and(registers)
            {
                // UCX may split a message anywhere.
                GpuPath::Direct { whole_lines: false }
            } else {
                GpuPath::Copied
            };
            device.cuda = gpu::may_claim(&device.name, &path, env, report);
            let (overrides, carrier) = match card {
                None => (config::for_tcp(version, env), Carrier::TaggedMessages),
                Some(_) if device.cuda => (config::ZERO_COPY.into(), Carrier::ActiveMessages),
                Some(_) => (Vec::new(), Carrier::ActiveMessages),
            };
            contexts.push(Setup {
                name: device.name.clone(),
                overrides,
                carrier,
                reaches_gpu: device.cuda,
            });
            devices.push(device);
        }
        let plan = Plan {
            devices,
            compat_id,
            transfer: Transfer::Tagged,
            eager_limit: settings.eager_limit.0,
            patience: settings.patience,
            signals_writes: false,
            polled_bytes: Protocols::longest_polled_receive(env),
        };
        Ok((Self { ucp, devices: contexts }, plan))
    }

    fn open_endpoint(&self, device: DeviceId) -> Result<UcxWorker> {
        let Setup { name, overrides, carrier, reaches_gpu } = &self.devices[device];
        let overrides = [&[(c"NET_DEVICES", name.as_str())], &overrides[..]].concat();
        UcxWorker::open(Context::open(self.ucp, &overrides, *reaches_gpu)?, *carrier)
    }
}

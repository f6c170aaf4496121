//! Weft over UCX: one UCP context and worker for each device, shared by all links. Notes are
//! active messages, and puts are tagged messages between mapped buffers.

mod api;
mod changes;
mod context;
mod devices;
mod ordered;
mod port;
#[rustfmt::skip]
mod sys;
mod tray;

use api::Ucp;
use changes::Change;
use context::Context;
use port::UcxPort;
use std::path::PathBuf;
use std::time::Duration;
use weft_core::settings::{Bytes, Declaration, Protocols};
use weft_core::{Context as _, Device, DeviceId, Env, Report, Result, settings};
use weft_mux::gpu::{self, Path};
use weft_mux::{Mux, Plan, Stack, Transfer};

/// The UCX fabric.
pub type Ucx = Mux<Contexts>;

settings! {
    struct Settings {
        /// The directory under which UCX is installed. Unset, the dynamic loader finds it.
        prefix: Option<PathBuf> = ("WEFT_UCX_PREFIX", ""),
        /// Take GPU pointers even where UCX moves them with CUDA copies, which can deadlock behind
        /// NCCL's kernel, as they do under PyTorch DDP. It also needs `NCCL_PROTO=Simple`.
        cuda_copy: bool = ("WEFT_UCX_CUDA_COPY", "off"),
        /// Messages up to this size are copied and sent at once, with no wait for the receiver.
        eager_limit: Bytes<0, 65536> = ("WEFT_UCX_EAGER_LIMIT", "8KiB"),
        /// How long a running peer may go unheard before its path counts as dead and traffic moves
        /// to another.
        patience: Duration = ("WEFT_UCX_PATIENCE", "4s"),
    }
}

/// How to open a context for each device.
pub struct Contexts {
    ucp: Ucp,
    /// Each device's name, and what its context changes.
    devices: Vec<(String, Vec<Change>)>,
    /// NCCL may use its LL protocol.
    allows_ll: bool,
}

impl Stack for Contexts {
    const NAME: &'static str = "ucx";
    const SETTINGS: &'static [Declaration] = Settings::DECLARED;

    type Port = UcxPort;

    fn discover(env: &Env, interfaces: &[Device], report: &mut Report) -> Result<(Self, Plan)> {
        let settings = Settings::read(env)?;
        let (version, ucp, uct) = api::load(settings.prefix.as_deref(), report)?;
        let survey = Context::open(ucp, &[])
            .context(|| "UCX cannot start (`ucx_info -d` lists its devices and transports)")?;
        let (mut devices, mut contexts, mut writes_gpu) = (Vec::new(), Vec::new(), false);
        let chosen = devices::choose(&survey.resources()?, env, interfaces, report)?;
        let dialect = changes::dialect(chosen.iter().any(|(_, card)| card.is_none()), env);
        for (mut device, card) in chosen {
            let registers = |(uct, card): (_, &String)| devices::registers_cuda(uct, card);
            let path = if !survey.knows_cuda() {
                Path::None("this UCX has no CUDA support, or UCX_TLS leaves it out".into())
            } else if let Err(error) = gpu::driver() {
                Path::None(error.to_string())
            } else if changes::allows_zero_copy(env)
                && uct.as_ref().zip(card.as_ref()).is_some_and(registers)
            {
                // UCX may split a message anywhere.
                Path::Direct { whole_lines: false }
            } else {
                Path::Copied { opt_in: Some(("WEFT_UCX_CUDA_COPY", settings.cuda_copy)) }
            };
            device.cuda = gpu::may_claim(&device.name, &path, env, report);
            let direct = device.cuda && matches!(path, Path::Direct { .. });
            let changes = match card {
                None => changes::for_tcp(version, env),
                Some(_) if direct => changes::ZERO_COPY.into(),
                Some(_) => Vec::new(),
            };
            writes_gpu |= direct;
            contexts.push((device.name.clone(), changes));
            devices.push(device);
        }
        let plan = Plan {
            devices,
            dialect,
            transfer: Transfer::Tagged,
            eager_limit: settings.eager_limit.0,
            patience: settings.patience,
            writes_gpu,
        };
        Ok((Self { ucp, devices: contexts, allows_ll: Protocols::read(env).ll }, plan))
    }

    fn open_port(&self, device: DeviceId) -> Result<UcxPort> {
        let (name, changes) = &self.devices[device];
        let changes = [&[(c"NET_DEVICES", name.as_str())], &changes[..]].concat();
        UcxPort::open(Context::open(self.ucp, &changes)?, self.allows_ll)
    }
}

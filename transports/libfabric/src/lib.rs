//! Weft over libfabric: one reliable datagram endpoint for each domain, shared by all links.

mod api;
mod compat;
mod defaults;
mod domain;
mod endpoint;
mod forks;
mod gpu;
mod host_register;
mod monitor;
mod negotiate;
mod offer;
mod orphans;
mod rdm;
mod shared_receive;
#[rustfmt::skip]
mod sys;

pub use defaults::{JobDefault, missing_defaults};

use api::{Api, Version};
use domain::Domain;
use endpoint::LibfabricEndpoint;
use negotiate::{Agreement, name_of};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;
use weft_core::settings::{Bytes, Declaration, Protocols, Value};
use weft_core::{Device, DeviceId, Env, Report, Result, Verdict, error, settings};
use weft_mux::{Mux, Plan, Provider, Transfer, longest_message};
use weft_oob::{Network, Tcp};

/// The libfabric fabric.
pub type Libfabric = Mux<LibfabricProvider>;

/// The longest message that RxM sends whole.
const RXM_EAGER: usize = 16 << 10;

struct Wanted(Transfer);

impl Value for Wanted {
    fn parse(text: &str) -> Option<Self> {
        let mut all = [Transfer::Tagged, Transfer::Rma].into_iter();
        all.find(|&transfer| text.eq_ignore_ascii_case(name_of(transfer))).map(Self)
    }

    fn expected() -> String {
        "tagged or rma".into()
    }
}

settings! {
    struct Settings {
        /// The directory under which libfabric is installed. Unset, the dynamic loader finds it.
        prefix: Option<PathBuf> = ("WEFT_LIBFABRIC_PREFIX", ""),
        /// How long messages travel. `auto` prefers tagged messages, but RMA writes for GPU
        /// memory unless the NIC lacks them, and under `ofi_rxm`, which cannot abort a tagged one.
        transfer: Option<Wanted> = ("WEFT_LIBFABRIC_TRANSFER", "auto"),
        /// Messages up to this size are copied and sent at once, with no wait for the receiver.
        eager_limit: Bytes<0, 65536> = ("WEFT_LIBFABRIC_EAGER_LIMIT", "8KiB"),
        /// How long a running peer may go unheard before its path counts as dead and traffic moves
        /// to another.
        patience: Duration = ("WEFT_LIBFABRIC_PATIENCE", "2.5s"),
    }
}

/// The chosen provider, and its terms.
pub struct LibfabricProvider {
    agreement: Agreement,
    eager_limit: usize,
}

impl Provider for LibfabricProvider {
    const NAME: &'static str = "libfabric";
    const SETTINGS: &'static [Declaration] = Settings::DECLARED;

    type OobFabric = Tcp;
    type Endpoint = LibfabricEndpoint;

    fn open_oob(env: &Env, report: &mut Report) -> Result<Network> {
        Network::open(Self::NAME, env, report)
    }

    fn discover(env: &Env, interfaces: &[Device], report: &mut Report) -> Result<(Self, Plan)> {
        let Settings { prefix, transfer, eager_limit: Bytes(eager_limit), patience } =
            Settings::read(env)?;
        let (api, library) = Api::load(prefix.as_deref(), report)?;
        let fork_safety = forks::prepare(&library, env);
        let agreement = negotiate::agree(api, transfer.map(|it| it.0), env, interfaces, report)?;
        let Agreement { provider, transfer, devices, .. } = &agreement;
        if let (Err(cause), "efa") = (fork_safety, provider.as_str()) {
            report
                .add(Verdict::Warning, provider, format!("a fork will abort this process: {cause}"))
                .remedy("if the job forks, set FI_EFA_FORK_SAFE=1 and leave huge pages off");
        }
        let sends_long = *transfer == Transfer::Tagged || longest_message(eager_limit) > RXM_EAGER;
        if sends_long && negotiate::has_fragile_long_messages(provider) {
            return Err(error!(
                Usage,
                "{provider} hangs or crashes when a connection closes in the middle of a tagged or \
                 long eager message; unset WEFT_LIBFABRIC_TRANSFER and WEFT_LIBFABRIC_EAGER_LIMIT"
            ));
        }
        if provider == "shm" && api.version < Version::LOCK_FREE_SHM {
            return Err(error!(
                Usage,
                "shm of libfabric {} hangs this process if a peer dies while it holds a lock; \
                 install libfabric {} or later, or choose another FI_PROVIDER",
                api.version,
                Version::LOCK_FREE_SHM
            ));
        }
        shared_receive::check(provider, env)?;
        let plan = Plan {
            devices: devices.clone(),
            compat_id: format!(
                "{provider} with {} transfers{}",
                name_of(*transfer),
                defaults::shared_terms(provider, env)
            ),
            transfer: *transfer,
            eager_limit,
            patience,
            signals_writes: agreement.signals_writes(),
            polled_bytes: Protocols::longest_polled_receive(env),
        };
        Ok((Self { agreement, eager_limit }, plan))
    }

    fn open_endpoint(&self, device: DeviceId) -> Result<LibfabricEndpoint> {
        let Agreement { offers, transfer, settings, .. } = &self.agreement;
        let domain = Domain::new(&offers[device], *transfer)?;
        LibfabricEndpoint::open(domain, settings, longest_message(self.eager_limit))
    }
}

/// Why `auto` should not even load libfabric, which takes a while, if this host has no card for it.
pub fn passed_over(_: &Env) -> Option<String> {
    let reason = "there is no EFA, Slingshot or Omni-Path card; WEFT_TRANSPORT=libfabric takes \
                  any provider";
    (!has_native_card(Path::new("/sys/class"))).then(|| reason.into())
}

fn has_native_card(classes: &Path) -> bool {
    let cards = |class| fs::read_dir(classes.join(class)).into_iter().flatten().flatten();
    let is_native = |card: fs::DirEntry| {
        let driver = fs::read_link(card.path().join("device/driver")).unwrap_or_default();
        driver.ends_with("efa") || driver.ends_with("hfi1")
    };
    cards("cxi").next().is_some() || cards("infiniband").any(is_native)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_cards_that_verbs_cannot_drive_count() {
        let root = std::env::temp_dir().join(format!("weft-cards-{}", std::process::id()));
        for (card, driver, native) in [
            ("infiniband/mlx5_0", "mlx5_core", false),
            ("infiniband/rdmap16s27", "efa", true),
            ("infiniband/hfi1_0", "hfi1", true),
            ("cxi/cxi0", "cxi_core", true),
        ] {
            let device = root.join(card).join("device");
            fs::create_dir_all(&device).unwrap();
            std::os::unix::fs::symlink(format!("../drivers/{driver}"), device.join("driver"))
                .unwrap();
            assert_eq!(has_native_card(&root), native, "{card}");
            fs::remove_dir_all(&root).unwrap();
        }
    }
}

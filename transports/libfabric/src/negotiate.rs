//! Chooses a provider, a way to transfer, and the devices.

use crate::api::Api;
use crate::gpu::Trial;
use crate::host_register;
use crate::monitor;
use crate::offer::{Offer, Request};
use crate::rdm::Setting;
use crate::sys::{FI_MR_ENDPOINT, FI_MR_LOCAL, FI_SOCKADDR_IN};
use weft_core::{Device, Env, Report, Result, Verdict, error};
use weft_mux::gpu::{self, GpuPath};
use weft_mux::{Transfer, prefer_interfaces};

/// The providers of fabrics that verbs cannot drive.
const NATIVE: [&str; 3] = ["efa", "cxi", "opx"];
/// These reach only this host, or are far too slow, so it takes `FI_PROVIDER` to choose one.
const ON_REQUEST: [&str; 3] = ["shm", "sm2", "sockets"];

pub struct Agreement {
    pub provider: String,
    pub transfer: Transfer,
    /// One of each for each domain.
    pub offers: Vec<Offer>,
    pub devices: Vec<Device>,
    pub settings: Vec<Setting>,
    /// How bytes could reach the GPU, whether or not the devices claim it.
    pub gpu_path: GpuPath,
}

impl Agreement {
    /// Whether a write can carry completion data to its target, which then needs no notice.
    ///
    /// No attribute says so: `cxi` has room for the data, and by default drops it from a write.
    pub fn signals_writes(&self) -> bool {
        self.transfer == Transfer::Rma
            && match &*self.provider {
                // The trial of GPU memory has shown that its writes are not emulated.
                "efa" => self.devices.iter().all(Device::reaches_gpu),
                "tcp" | "net" => self.offers.iter().all(Offer::has_wide_signals),
                _ => false,
            }
    }
}

/// A way to transfer, and the offers for it.
type Offered = (Transfer, Vec<Offer>);

pub fn name_of(transfer: Transfer) -> &'static str {
    match transfer {
        Transfer::Tagged => "tagged",
        Transfer::Rma => "rma",
    }
}

/// Whether the provider hangs or crashes if a connection closes in the middle of a message above
/// 16 KiB, as it does when the peer is killed.
///
/// RxM sends one in segments. Up to 1.22 it loops for ever on one whose segments have not all
/// come, and from 2.0 it follows a wild pointer. Before 1.18 its socket providers use a read
/// instead, and free that twice.
pub fn has_fragile_long_messages(provider: &str) -> bool {
    provider.ends_with(";ofi_rxm")
}

fn choose_provider(api: Api, env: &Env) -> Result<String> {
    let asked = env.get("FI_PROVIDER");
    let mut offers = Offer::find(api, Request::default())?;
    offers.retain(|offer| asked.is_some() || !ON_REQUEST.contains(&&*offer.core()));
    let by_name =
        env.get("WEFT_TRANSPORT").is_some_and(|name| name.eq_ignore_ascii_case("libfabric"));
    match (offers.iter().find(|offer| NATIVE.contains(&&*offer.core())), offers.first()) {
        (Some(native), _) => Ok(native.provider()),
        (None, Some(first)) if by_name => Ok(first.provider()),
        (None, Some(first)) => Err(error!(
            System,
            "it offers {}, and is chosen unasked only for {}",
            first.provider(),
            NATIVE.join(", ")
        )),
        (None, None) => Err(error!(
            System,
            "no provider{} has a reliable datagram endpoint here; `fi_info -t FI_EP_RDM` lists \
             them, and FI_LOG_LEVEL=info says why each fails",
            asked.map_or(String::new(), |asked| format!(" within FI_PROVIDER={asked}"))
        )),
    }
}

/// The offers for the first of `transfers` that the provider has.
fn first_offered(
    api: Api,
    request: Request<'_>,
    transfers: impl Iterator<Item = Transfer>,
) -> Result<Option<Offered>> {
    for transfer in transfers {
        let mut offers = Offer::find(api, Request { transfer: Some(transfer), ..request })?;
        // Asking for a provider also brings the layers that can be stacked on it.
        offers.retain(|offer| request.provider == Some(&offer.provider()));
        if !offers.is_empty() {
            return Ok(Some((transfer, offers)));
        }
    }
    Ok(None)
}

/// Keeps one offer a domain, and of those that are interfaces only the ones that TCP would use.
fn choose_devices(
    mut offers: Vec<Offer>,
    interfaces: &[Device],
    report: &mut Report,
) -> (Vec<Offer>, Vec<Device>) {
    offers.sort_by_key(|offer| offer.info().addr_format != FI_SOCKADDR_IN);
    let mut domains: Vec<(Offer, Device)> = Vec::new();
    for offer in offers {
        let mut device = offer.device();
        if let Some(interface) = interfaces.iter().find(|interface| interface.name == device.name) {
            (device.pci_path, device.speed_mbps) =
                (interface.pci_path.clone(), interface.speed_mbps);
        }
        if domains.iter().all(|(_, known)| known.name != device.name) {
            domains.push((offer, device));
        }
    }
    // Names follow the order of probing, so only this gives a card the same number on every host.
    // Domains that are not on the bus go last, in the library's order.
    domains.sort_by_cached_key(|(offer, _)| {
        let address = offer.pci_address();
        (address.is_none(), address)
    });
    prefer_interfaces(&mut domains, |(_, device)| &device.name, interfaces, report);
    domains.into_iter().unzip()
}

/// Tries GPU memory with the first of `transfers` that the NIC itself can do.
fn try_gpu_memory(
    api: Api,
    request: Request<'_>,
    env: &Env,
    mut transfers: impl Iterator<Item = Transfer>,
) -> Result<(Trial, Option<Offered>)> {
    let (driver, request) = (weft_cuda::Driver::probe()?, Request { gpu: true, ..request });
    let mut lack = "this build of it lacks FI_HMEM";
    while let Some((transfer, mut offers)) = first_offered(api, request, &mut transfers)? {
        offers.iter_mut().for_each(|offer| host_register::avoid(offer, env));
        match Trial::run(&offers[0], transfer, driver)? {
            Some(trial) => return Ok((trial, Some((transfer, offers)))),
            None => lack = "it only emulates RMA writes here; unset WEFT_LIBFABRIC_TRANSFER",
        }
    }
    Err(error!(System, "{lack}"))
}

pub fn agree(
    api: Api,
    wanted: Option<Transfer>,
    env: &Env,
    interfaces: &[Device],
    report: &mut Report,
) -> Result<Agreement> {
    let provider = choose_provider(api, env)?;
    // Before the first domain opens, which the trial of GPU memory may do.
    monitor::avoid_patching_libc(api, &provider, env);
    let request = Request { provider: Some(&provider), ..Request::default() };
    let allowed =
        |order: [Transfer; 2]| order.into_iter().filter(|&t| wanted.is_none_or(|w| w == t));

    // Only a write is sure to go straight to the GPU. For the host, a tagged put is one message on
    // every provider.
    let for_gpu = try_gpu_memory(api, request, env, allowed([Transfer::Rma, Transfer::Tagged]));
    let (trial, offered) =
        for_gpu.unwrap_or_else(|error| (Trial::failed(GpuPath::None(error.to_string())), None));
    let (trial, offered) = match gpu::may_claim(&provider, &trial.path, env, report) {
        true => (trial, offered),
        false => {
            let transfers = allowed(match has_fragile_long_messages(&provider) {
                true => [Transfer::Rma, Transfer::Tagged],
                false => [Transfer::Tagged, Transfer::Rma],
            });
            (Trial::failed(trial.path), first_offered(api, request, transfers)?)
        }
    };
    let (transfer, offers) = offered.ok_or_else(|| match wanted {
        Some(wanted) => error!(
            Usage,
            "{provider} cannot do WEFT_LIBFABRIC_TRANSFER={}; unset it",
            name_of(wanted)
        ),
        None => error!(System, "{provider} has neither tagged messages nor RMA; set FI_PROVIDER"),
    })?;

    let (offers, mut devices) = choose_devices(offers, interfaces, report);
    let features = [
        (offers[0].has_mr_mode(FI_MR_LOCAL), ", FI_MR_LOCAL"),
        (offers[0].has_mr_mode(FI_MR_ENDPOINT), ", FI_MR_ENDPOINT"),
        (trial.by_pointer, ", CUDA pointers"),
        (trial.by_dmabuf, ", dma-buf"),
    ];
    let features: String = features.iter().filter(|(has, _)| *has).map(|(_, name)| *name).collect();
    let (name, inject) = (name_of(transfer), offers[0].inject_size());
    let terms = format!("{name} transfers, inject size {inject}{features}");
    report.add(Verdict::Note, &provider, terms);
    for device in &mut devices {
        (device.cuda, device.dmabuf) = (trial.by_pointer, trial.by_dmabuf);
        let reason = format!("a domain of {provider}, at {} Mbit/s", device.speed_mbps);
        report.add(Verdict::Chosen, &device.name, reason);
    }
    Ok(Agreement {
        provider,
        transfer,
        offers,
        devices,
        settings: trial.settings,
        gpu_path: trial.path,
    })
}

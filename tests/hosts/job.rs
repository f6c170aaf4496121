//! Starts a job's process on a described host: under `weft run`, in namespaces of its own, with the
//! description mounted on `/sys` and stand-ins for the NIC's libraries and CUDA.

use crate::description::{self, Function, Kind};
use crate::probe::{self, Answer, Flush, GpuDirect, Properties};
use crate::sysfs;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs, process};
use tempfile::TempDir;
use weft_testing::hosts::{end_if_hung, rerun, role};
use weft_testing::{build_library, nic};

/// Takes the host's folder and name, and then the command.
const ENTER: &str = r#"
    PATH=$PATH:/usr/sbin:/sbin
    ip link set lo up
    hostname "$2"
    mount --no-mtab --bind "$1/sys" /sys
    mount --no-mtab --bind "$1/run" /var/run
    shift 2
    exec "$@"
"#;

/// The stand-ins for libfabric and for its CUDA driver.
static LIBFABRIC: LazyLock<PathBuf> = LazyLock::new(|| {
    let source = weft_testing::root().join("tests/fabrics/stand-ins");
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("hosts");
    let versions = ["-Wl,--version-script=fabric.map"];
    fs::create_dir_all(folder.join("lib")).unwrap();
    build_library(&source.join("fabric.c"), &folder.join("lib/libfabric.so.1"), &versions);
    build_library(&source.join("cuda.c"), &folder.join("libcuda.so.1"), &[""; 0]);
    folder
});

pub struct Job {
    functions: Vec<Function>,
    folder: TempDir,
    host_name: &'static str,
    env: BTreeMap<&'static str, OsString>,
}

impl Job {
    /// A job on the host of `described/NAME.txt`. The process that it starts runs the calling test
    /// again, and turns into the probe here.
    pub fn on(name: &str) -> Self {
        if role().is_some() {
            end_if_hung();
            probe::run();
            process::exit(0);
        }
        let functions = description::read(name);
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        sysfs::write(&folder.path().join("sys"), &functions);
        fs::create_dir(folder.path().join("run")).unwrap();
        let job = Self { functions, folder, host_name: "node-1", env: BTreeMap::new() };
        job.with("NCCL_SOCKET_IFNAME", "=lo")
    }

    pub fn with(mut self, variable: &'static str, value: impl Into<OsString>) -> Self {
        self.env.insert(variable, value.into());
        self
    }

    /// Its cards are the software NIC, which registers GPU memory in the ways that `gpu` lists.
    pub fn verbs(self, gpu: &str) -> Self {
        let libraries =
            env::join_paths(["verbs", "mlx5", "cuda"].map(nic::library_folder)).unwrap();
        let (fabric, journal) = (self.path("fabric"), self.path("journal"));
        fs::create_dir_all(&fabric).unwrap();
        self.with("LD_LIBRARY_PATH", libraries)
            .with("STAND_IN_GPU", gpu)
            .with("STAND_IN_FABRIC", fabric)
            .with("STAND_IN_JOURNAL", journal)
    }

    /// Its cards are the stand-in libfabric's, with the `traits` that `fabric.c` explains.
    pub fn libfabric(self, traits: &str) -> Self {
        let line = |card: &Function| {
            let (name, gbit) = (card.get("name")?, card.require("gbit"));
            let provider_and_domain = match card.kind {
                Kind::Efa => format!("efa {name}-rdm"),
                _ => format!("cxi {name}"),
            };
            Some(format!("{provider_and_domain} {} {gbit} {name} {}\n", card.bus_id, card.device))
        };
        let cards: String = self.functions.iter().filter_map(line).collect();
        let log = self.path("stand-in.log");
        self.with("LD_LIBRARY_PATH", &*LIBFABRIC)
            .with("WEFT_LIBFABRIC_PREFIX", &*LIBFABRIC)
            .with("STAND_IN", format!("{traits} holds-writes"))
            .with("STAND_IN_CARDS", cards)
            .with("STAND_IN_LOG", log)
    }

    /// `NCCL_TOPO_FILE` names the host's topology file.
    pub fn with_topology_file(self) -> Self {
        let path = self.write_topology_file("topology.xml");
        self.with("NCCL_TOPO_FILE", path)
    }

    /// The host's topology file is where NCCL looks unasked.
    pub fn with_default_topology_file(self) -> Self {
        self.write_topology_file("run/nvidia-topologyd/virtualTopology.xml");
        self
    }

    fn write_topology_file(&self, relative: &str) -> PathBuf {
        let path = self.path(relative);
        sysfs::put(&path, &description::topology_file(&self.functions));
        path
    }

    pub fn with_port_down(self, name: &str) -> Self {
        let card = self.functions.iter().find(|card| card.get("name") == Some(name)).unwrap();
        sysfs::unplug(&self.path("sys"), card);
        self
    }

    /// The same job on a second host of this kind.
    pub fn on_next_host(self) -> Self {
        Self { host_name: "node-2", ..self }
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.folder.path().join(relative)
    }

    pub fn start(&self) -> Choices {
        // SAFETY: `geteuid` cannot fail.
        let namespaces = if unsafe { libc::geteuid() } == 0 { "-mnu" } else { "-Urmnu" };
        let (folder, weft) = (self.folder.path().to_str().unwrap(), weft_testing::program());
        let enter = ["unshare", namespaces, "sh", "-ec", ENTER, "sh", folder, self.host_name];
        let weft_run = [weft.to_str().unwrap(), "run", "--"];
        let mut command = rerun(&[&enter[..], &weft_run].concat(), "probe");
        let is_setting =
            |name: &String| ["NCCL_", "WEFT_", "FI_"].iter().any(|it| name.starts_with(it));
        for name in env::vars().map(|(name, _)| name).filter(is_setting) {
            command.env_remove(name);
        }
        let (answer, journal) = (self.path("answer.json"), self.path("journal"));
        fs::write(&journal, "").unwrap();
        let output = command.envs(&self.env).env(probe::ANSWER_FILE, &answer).output().unwrap();
        let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success(), "{}\n{log}", output.status);
        let Answer { devices, flush, protocols } =
            serde_json::from_slice(&fs::read(answer).unwrap()).unwrap();
        let choices = Choices { devices, flush, protocols, log };
        choices.assert_only_rails_were_used(&fs::read_to_string(journal).unwrap());
        choices
    }
}

/// When NCCL is to flush a receive into GPU memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Flushed {
    AsNcclDecides,
    Always,
}

/// What the library chose on a host.
pub struct Choices {
    devices: Vec<Properties>,
    flush: Option<Flush>,
    pub protocols: Option<String>,
    pub log: String,
}

impl Choices {
    /// What the log says of a device, as in `a, b; spares: c`.
    #[track_caller]
    pub fn rails(&self, device: &str) -> &str {
        let subject = format!("rails of {device}: ");
        let found = self.log.lines().find_map(|line| Some(line.split_once(&subject)?.1));
        found.unwrap_or_else(|| panic!("no {subject:?} in:\n{}", self.log))
    }

    /// The software NIC's `journal` names the cards that the probe's connection really took.
    fn assert_only_rails_were_used(&self, journal: &str) {
        for card in
            journal.lines().filter_map(|line| line.strip_prefix("connect ")?.split(' ').next())
        {
            let rails = match &self.devices[..] {
                [only] => &only.name,
                devices => self.rails(&devices[0].name).split(';').next().unwrap(),
            };
            assert!(
                rails.split(", ").any(|rail| rail.trim_end_matches("_dma") == card),
                "{card} is not among {rails}"
            );
        }
    }

    /// `expected` has a line for each device, in order: its name, bus id, Gbit/s, and rails.
    #[track_caller]
    pub fn assert_devices(&self, expected: &str) {
        let line = |it: &Properties| {
            format!("{} {} {} {}", it.name, it.bus_id, it.gbit, self.rails(&it.name))
        };
        let found: Vec<_> = self.devices.iter().map(line).collect();
        let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        let expected: Vec<_> = expected.trim().lines().map(words).collect();
        assert!(found == expected, "the devices are:\n{}", found.join("\n"));
    }

    pub fn bus_ids(&self) -> Vec<&str> {
        self.devices.iter().map(|it| &*it.bus_id).collect()
    }

    /// Each device's GUID and port, as in `1f/1 1f/2`.
    pub fn guids_and_ports(&self) -> String {
        let each: Vec<_> =
            self.devices.iter().map(|it| format!("{:x}/{}", it.guid, it.port)).collect();
        each.join(" ")
    }

    /// For cards with no GUID of their own: no two on this host and the `next` have the same.
    #[track_caller]
    pub fn assert_guids_are_unique_with(&self, next: &Self) {
        let guids: BTreeSet<_> =
            self.devices.iter().chain(&next.devices).map(|it| it.guid).collect();
        assert_eq!(guids.len(), 2 * self.devices.len());
    }

    /// Every device takes GPU memory in this way, and a flush reads through the NIC.
    #[track_caller]
    pub fn assert_gpudirect(&self, mode: GpuDirect, flushed: Flushed) {
        for device in &self.devices {
            let found = (device.gpudirect, device.force_flush);
            assert_eq!(found, (mode, flushed == Flushed::Always), "{}:\n{}", device.name, self.log);
        }
        assert_eq!(self.flush, (mode != GpuDirect::Off).then_some(Flush::ReadsThroughNic));
    }
}

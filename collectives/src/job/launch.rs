//! Who this process is, and where the ranks meet.

use super::MAX_RANKS;
use fnv::FnvHasher;
use std::hash::Hasher;
use std::io;
use std::net::{IpAddr, Ipv4Addr, TcpListener, ToSocketAddrs};
use std::time::Duration;
use weft_core::settings::Count;
use weft_core::{Context, Env, Result, error};
use weft_encryption::Key;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const DEFAULT_PORT: &str = "29500";

/// The variables that one launcher sets.
struct Launcher {
    rank: &'static str,
    ranks: &'static str,
    local_rank: &'static str,
    local_ranks: &'static str,
    /// Together they name the job.
    job: &'static [&'static str],
}

/// The innermost first: torchrun and mpirun are often started by Slurm.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        rank: "RANK",
        ranks: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_ranks: "LOCAL_WORLD_SIZE",
        job: &[TORCHRUN],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        ranks: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_ranks: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE"],
    },
    Launcher {
        rank: "PMI_RANK",
        ranks: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_ranks: "MPI_LOCALNRANKS",
        job: &["PMI_JOBID"],
    },
    Launcher {
        rank: "SLURM_PROCID",
        ranks: "SLURM_NTASKS",
        local_rank: "SLURM_LOCALID",
        local_ranks: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];
const TORCHRUN: &str = "TORCHELASTIC_RUN_ID";

/// One process's place in a job.
#[derive(Debug)]
pub struct Launch {
    pub(super) rank: usize,
    pub(super) ranks: usize,
    pub(super) timeout: Duration,
    /// Tells this job from a neighbour's on the same ports. It is no secret.
    pub(super) job: u64,
    pub(super) key: Option<Key>,
    local_rank: usize,
    on_one_host: bool,
    host: String,
    port: u16,
    listener: Option<TcpListener>,
}

impl Launch {
    /// Rank `rank` of `ranks`. Rank 0 listens at `host` and `port`, and the others call there.
    ///
    /// They meet under the key of this process's `WEFT_KEY_FILE`, if that is set.
    pub fn new(rank: usize, ranks: usize, host: &str, port: u16) -> Result<Self> {
        Ok(Self::without_key(rank, ranks, host, port)?.with_key(Key::from_env(&Env::capture())?))
    }

    fn without_key(rank: usize, ranks: usize, host: &str, port: u16) -> Result<Self> {
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(error!(Argument, "a job has 1 to {MAX_RANKS} ranks, not {ranks}"));
        }
        if rank >= ranks {
            return Err(error!(
                Argument,
                "there is no rank {rank} among {ranks}; they count from 0"
            ));
        }
        if port == 0 && ranks > 1 {
            return Err(error!(Argument, "the ranks cannot meet on port 0; choose a free one"));
        }
        Ok(Self {
            rank,
            ranks,
            timeout: DEFAULT_TIMEOUT,
            job: fingerprint(port, ""),
            key: None,
            local_rank: 0,
            on_one_host: false,
            host: host.trim_matches(['[', ']']).into(),
            port,
            listener: None,
        })
    }

    /// Every rank of a job on this host, which meets on a free loopback port.
    pub fn local(ranks: usize) -> Result<Vec<Self>> {
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context(|| "cannot listen on loopback")?;
        let port = listener.local_addr()?.port();
        let launch =
            |rank| Ok(Self { local_rank: rank, ..Self::new(rank, ranks, "127.0.0.1", port)? });
        let mut all = (0..ranks.max(1)).map(launch).collect::<Result<Vec<_>>>()?;
        all[0].listener = Some(listener);
        Ok(all)
    }

    /// Whether a launcher has given this process a rank.
    pub fn is_in(env: &Env) -> bool {
        launcher(env).is_some()
    }

    /// The place that torchrun, mpirun or Slurm gave this process. The ranks meet at `MASTER_ADDR`
    /// and `MASTER_PORT`, under the key of `WEFT_KEY_FILE`, and the timeout is `WEFT_TIMEOUT`.
    pub fn from_env(env: &Env) -> Result<Self> {
        let launcher = launcher(env).ok_or_else(|| {
            error!(
                Usage,
                "this process has no rank; start it with mpirun, torchrun or srun, or set RANK, \
                 WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
            )
        })?;
        if env.get(launcher.ranks).is_none() {
            return Err(error!(Usage, "{} is set, so set {} too", launcher.rank, launcher.ranks));
        }
        let ranks = env.read::<Count<1, MAX_RANKS>>(launcher.ranks, "")?.0;
        let rank = env.read::<Count<0, { MAX_RANKS - 1 }>>(launcher.rank, "")?.0;
        let on_one_host = ranks == 1 || env.get(launcher.local_ranks) == Some(&ranks.to_string());
        let host =
            env.get("MASTER_ADDR").or(on_one_host.then_some("127.0.0.1")).ok_or_else(|| {
                error!(
                    Usage,
                    "set MASTER_ADDR to the host of rank 0, on every rank (mpirun needs -x)"
                )
            })?;
        let port = env.read::<Count<1, 65535>>("MASTER_PORT", DEFAULT_PORT)?.0 as u16;
        // torchrun's own store has the port, and logs a warning about each caller that it does not know.
        let port = if env.get(TORCHRUN).is_some() { after(port) } else { port };
        let launch = Self::without_key(rank, ranks, host, port)
            .context(|| format!("{} and {}", launcher.rank, launcher.ranks))?;
        let job: Vec<_> = launcher.job.iter().filter_map(|name| env.get(name)).collect();
        Self {
            job: fingerprint(port, &job.join(".")),
            local_rank: env.read::<Count<0, MAX_RANKS>>(launcher.local_rank, "0")?.0,
            on_one_host,
            key: Key::from_env(env)?,
            ..launch
        }
        .with_timeout_from(env)
    }

    /// Sets how long to wait for ranks to arrive, and for a call to make any progress.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sets the key under which the ranks meet. The transport reads its own from its settings.
    #[must_use]
    pub fn with_key(self, key: Option<Key>) -> Self {
        Self { key, ..self }
    }

    /// Takes the timeout from `WEFT_TIMEOUT`, if that is set.
    pub fn with_timeout_from(self, env: &Env) -> Result<Self> {
        let timeout = env.get("WEFT_TIMEOUT").map(|_| env.read("WEFT_TIMEOUT", "")).transpose()?;
        Ok(Self { timeout: timeout.unwrap_or(self.timeout), ..self })
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// Its position among the ranks on this host, for choosing a GPU. 0 if the launcher does not say.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// The port at which the ranks meet, unless something else holds it.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The second is for a program whose framework has taken the first.
    pub(super) fn ports(&self) -> impl Iterator<Item = u16> {
        [self.port, after(self.port)].into_iter()
    }

    pub(super) fn place(&self) -> String {
        format!("{} port {}", self.host, self.port)
    }

    pub(super) fn resolve(&self) -> Result<Vec<IpAddr>> {
        let found = (self.host.as_str(), self.port).to_socket_addrs();
        let found =
            found.map_err(|cause| error!(Usage, "cannot resolve {}: {cause}", self.host))?;
        Ok(found.map(|address| address.ip()).collect())
    }

    /// Listens on the one address that the other ranks call.
    pub(super) fn listen(&mut self) -> Result<TcpListener> {
        if let Some(listener) = self.listener.take() {
            return Ok(listener);
        }
        let mut hosts = self.resolve().context(|| "check MASTER_ADDR")?;
        let means_loopback =
            self.host.starts_with("localhost") || self.host.parse::<IpAddr>().is_ok();
        if hosts.iter().all(IpAddr::is_loopback) && !means_loopback && !self.on_one_host {
            // Debian maps a host's own name to loopback, so we cannot tell what others call.
            hosts = vec![Ipv4Addr::UNSPECIFIED.into()];
        }
        let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
        for host in hosts {
            for port in self.ports() {
                match TcpListener::bind((host, port)) {
                    Ok(listener) => return Ok(listener),
                    Err(cause) => failure = cause,
                }
                if failure.kind() != io::ErrorKind::AddrInUse {
                    break;
                }
            }
        }
        Err(error!(
            Usage,
            "rank 0 cannot listen on {}: {failure}; MASTER_ADDR must be an address of its host, \
             and MASTER_PORT free there",
            self.place()
        ))
    }
}

fn launcher(env: &Env) -> Option<&'static Launcher> {
    let [.., pmi, slurm] = &LAUNCHERS;
    let has = |name| env.get(name).is_some();
    // srun sets PMI's rank too, but only its own variables give the place on the host.
    let by_srun = !has(pmi.local_rank)
        && [(pmi.rank, slurm.rank), (pmi.ranks, slurm.ranks)]
            .iter()
            .all(|(a, b)| env.get(a) == env.get(b));
    // A batch script has the variables of a first task, although nothing has started the others.
    let in_script = env.get("ENVIRONMENT") == Some("BATCH") && !has("SLURM_STEP_ID");
    let misleads = |rank| (rank == pmi.rank && by_srun) || (rank == slurm.rank && in_script);
    LAUNCHERS.iter().find(|launcher| has(launcher.rank) && !misleads(launcher.rank))
}

fn after(port: u16) -> u16 {
    port.checked_add(1).unwrap_or(u16::MAX - 2)
}

/// Identifies a job. Every build must agree on it, which std's hasher does not guarantee.
fn fingerprint(port: u16, job: &str) -> u64 {
    let mut hasher = FnvHasher::default();
    hasher.write(&port.to_le_bytes());
    hasher.write(job.as_bytes());
    hasher.finish()
}

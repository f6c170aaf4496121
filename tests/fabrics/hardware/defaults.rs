//! What NCCL ends up with on EFA and Slingshot: through the env plugin, through `weft run`, and
//! through neither. The shipped library runs under the C driver, on the stand-ins.

use super::gpu::move_and_flush;
use super::{SIMPLE, pretend, take_log, with_stand_ins};
use crate::driver::{self, NEWEST, lines_with, output};
use crate::{LIBFABRIC, open};
use serde_json::{Value, json};
use std::process::Command;
use std::{env, fs};
use weft_core::Qos;
use weft_testing::traffic::until;
use weft_testing::{assert_says, library, program};

/// The stand-in as an EFA that does not promise whole lines, as on p4d and p5en.
const EFA: &str = "efa hmem p2p";
const EFA_WITH_WHOLE_LINES: &str = "efa hmem p2p write-lines";
const CXI: &str = "cxi hmem p2p";

const ONLY_WEFT: (&str, &str) = ("NCCL_NET", "weft");
const PLUGIN: (&str, &str) = ("ENV_PLUGIN", "v2");
const CHUNKS: &str =
    "NCCL_P2P_NET_CHUNKSIZE=524288 NCCL_NVLS_CHUNKSIZE=524288 NCCL_NVLSTREE_MAX_CHUNKSIZE=524288";
const HOST_REGISTER: &str = "FI_CXI_DISABLE_HOST_REGISTER";

/// The log of a job that `launcher` starts, with `settings`.
fn start(launcher: &[&str], traits: &str, settings: &[(&str, &str)]) -> String {
    pretend(traits);
    let mut job = Command::new("env");
    job.args(launcher).arg(driver::executable(NEWEST)).arg(library()).arg("settings");
    output(job.envs(settings.iter().copied()))
}

/// What NCCL believes, by that log, besides that there is a tuner. No card may take that away, since
/// the job's other hosts may have none.
fn seen(log: &str) -> String {
    let line = log.lines().find_map(|line| line.strip_prefix("sees:")).expect(log);
    assert_says(line, &[" tuner"]);
    line.replace(" tuner", "").trim().into()
}

fn weft(traits: &str, arguments: &[&str], settings: &[(&str, &str)]) -> Value {
    pretend(traits);
    let mut weft = Command::new(program());
    let ran = weft.arg("--json").args(arguments).envs(settings.iter().copied()).output().unwrap();
    serde_json::from_slice(&ran.stdout).unwrap()
}

/// Runs what follows on a host whose only card is `card`, a folder under `/sys/class`.
fn with_card(card: &str) -> String {
    format!(
        "mount -t tmpfs tmpfs /sys/class; mkdir -p /sys/class/{card}/device; \
         ln -s ../drivers/efa /sys/class/{card}/device/driver; exec \"$0\" \"$@\""
    )
}

#[test]
fn the_env_plugin_rules_out_only_what_gpudirect_needs() {
    with_stand_ins(&[LIBFABRIC, ONLY_WEFT], || {
        let sizes = format!("NCCL_BUFFSIZE=8388608 {CHUNKS}");
        for (version, traits, expected) in [
            ("v1", EFA, format!("GPUDirect NCCL_PROTO=Simple {sizes}")),
            ("v2", EFA, format!("GPUDirect NCCL_PROTO=Simple {sizes}")),
            ("v2", EFA_WITH_WHOLE_LINES, format!("GPUDirect {sizes}")),
            ("v2", "efa", sizes.clone()),
            ("v2", CXI, "GPUDirect NCCL_PROTO=Simple".into()),
            ("v2", "cxi", String::new()),
            ("v2", "", String::new()),
        ] {
            let log = start(&[], traits, &[("ENV_PLUGIN", version)]);
            assert_eq!(seen(&log), expected, "{traits}: {log}");
            assert!(!log.contains("WARN"), "{log}");
        }
        let on_tcp = start(&[], EFA, &[PLUGIN, ("WEFT_TRANSPORT", "tcp")]);
        assert_eq!(seen(&on_tcp), "");
    });
}

#[test]
fn where_no_default_is_in_force_it_warns_and_stays_on_host_memory() {
    with_stand_ins(&[LIBFABRIC], || {
        let early = ("READ_EARLY", "NCCL_BUFFSIZE");
        for settings in [&[ONLY_WEFT][..], &[PLUGIN], &[PLUGIN, ONLY_WEFT, early]] {
            let log = start(&[], EFA, settings);
            assert_eq!(seen(&log), "", "{log}");
            let [warning] = lines_with(&log, "WARN")[..] else { panic!("{log}") };
            assert_says(warning, &["host memory only", "set NCCL_PROTO=Simple on every rank"]);
        }
    });
}

#[test]
fn the_users_values_win_over_the_env_plugin() {
    with_stand_ins(&[LIBFABRIC, ONLY_WEFT, PLUGIN], || {
        for (setting, expected) in [
            (("NCCL_PROTO", "^LL128"), "NCCL_PROTO=^LL128"),
            (("NCCL_PROTO", ""), "GPUDirect NCCL_PROTO=Simple"),
            // Sends would use LL under any NCCL_PROTO, so Simple would buy nothing.
            (("NCCL_ALLOC_P2P_NET_LL_BUFFERS", "1"), ""),
            (("NCCL_NET_SHARED_BUFFERS", "0"), ""),
        ] {
            assert_eq!(seen(&start(&[], CXI, &[setting])), expected, "{setting:?}");
        }
        for setting in [("NCCL_BUFFSIZE", "65536"), ("SET_LATE", "NCCL_BUFFSIZE=65536")] {
            let log = start(&[], "efa", &[setting]);
            assert_eq!(seen(&log), format!("NCCL_BUFFSIZE=65536 {CHUNKS}"));
        }
    });
}

#[test]
fn ll128_cannot_come_back_once_gpu_memory_is_claimed() {
    with_stand_ins(&[LIBFABRIC, ONLY_WEFT, PLUGIN], || {
        let log = start(&[], CXI, &[("SET_LATE", "NCCL_PROTO=LL128")]);
        assert_eq!(seen(&log), "GPUDirect NCCL_PROTO=Simple");
        assert_says(&log, &["WARN NET/weft: NCCL_PROTO stays Simple"]);
    });
}

#[test]
fn hosts_with_different_defaults_do_not_connect() {
    with_stand_ins(&[LIBFABRIC], || {
        pretend(EFA_WITH_WHOLE_LINES);
        for (name, value) in [("NCCL_PROTO", "Simple"), ("NCCL_BUFFSIZE", "8388608")] {
            let (from, to) = (open(&[(name, value)]).0.unwrap(), open(&[]).0.unwrap());
            let (_listener, mut handle) = to.listen(0).unwrap();
            let error = until(|| from.connect(0, &mut handle, Qos::default())).err().unwrap();
            assert_says(&error.to_string(), &[&format!("{name}={value} and the peer uses efa")]);
        }
    });
}

#[test]
fn weft_run_serves_an_nccl_that_has_no_env_plugin() {
    with_stand_ins(&[LIBFABRIC], || {
        let weft = program();
        let run = |traits| start(&[weft.to_str().unwrap(), "run", "--"], traits, &[]);
        let sizes = format!("NCCL_BUFFSIZE=8388608 {CHUNKS}");
        assert_eq!(seen(&run(EFA)), format!("GPUDirect NCCL_PROTO=Simple {sizes}"));
        assert_eq!(seen(&run(EFA_WITH_WHOLE_LINES)), format!("GPUDirect {sizes}"));
        assert_eq!(seen(&run(CXI)), "GPUDirect NCCL_PROTO=Simple");
    });
}

#[test]
fn weft_run_leaves_alone_what_the_user_has_chosen() {
    with_stand_ins(&[LIBFABRIC], || {
        let added = |settings: &[(&str, &str)]| {
            let mut all = weft(CXI, &["run", "true"], settings)["environment"].take();
            let is_usual = |name: &str| {
                name.starts_with("NCCL_NET") || matches!(name, "NCCL_DEBUG" | "NCCL_COLLNET_ENABLE")
            };
            all.as_object_mut().unwrap().retain(|name, _| !is_usual(name));
            all
        };
        let all = json!({"NCCL_PROTO": "Simple", HOST_REGISTER: "1", "NCCL_ENV_PLUGIN": library()});
        assert_eq!(added(&[]), all);
        assert_eq!(added(&[("WEFT_TRANSPORT", "tcp")]), json!({}));
        assert_eq!(added(&[("WEFT_TRANSPORT", "verbs")]), json!({}));
        assert_eq!(added(&[("WEFT_TRANSPORT", "auto")]), json!({}));

        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("nccl.conf");
        fs::write(&file, format!("NCCL_PROTO=LL\r\nNCCL_ENV_PLUGIN=none\r\n{HOST_REGISTER}=0\r\n"))
            .unwrap();
        assert_eq!(added(&[("NCCL_CONF_FILE", file.to_str().unwrap())]), json!({}));

        std::os::unix::fs::symlink(library(), folder.path().join("libnccl-env.so")).unwrap();
        let path = format!("{}:{}", folder.path().display(), env::var("LD_LIBRARY_PATH").unwrap());
        let beside_another = json!({"NCCL_PROTO": "Simple", HOST_REGISTER: "1"});
        assert_eq!(added(&[("LD_LIBRARY_PATH", &path)]), beside_another);
    });
}

#[test]
fn the_doctor_names_the_defaults_that_a_job_would_lack() {
    with_stand_ins(&[LIBFABRIC, ONLY_WEFT], || {
        let warnings = |settings: &[(&str, &str)]| {
            let report = weft(CXI, &["doctor"], settings);
            let findings = report["findings"].as_array().unwrap().iter();
            findings.filter(|it| it["level"] == "warning").map(Value::to_string).collect::<String>()
        };
        let host_register = format!("{HOST_REGISTER} is unset");
        assert_says(&warnings(&[]), &[&host_register, "NCCL_PROTO is unset", "host memory only"]);
        let with_plugin = warnings(&[("NCCL_ENV_PLUGIN", library().to_str().unwrap())]);
        assert_says(&with_plugin, &[&host_register]);
        assert!(!with_plugin.contains("NCCL_PROTO"), "{with_plugin}");
        assert!(!warnings(&[(HOST_REGISTER, "1")]).contains(HOST_REGISTER));
    });
}

#[test]
fn cxi_is_kept_from_registering_its_buffers_with_cuda() {
    with_stand_ins(&[LIBFABRIC, SIMPLE], || {
        pretend(CXI);
        move_and_flush(&*open(&[]).0.unwrap());
        let log = take_log();
        assert_says(&log, &["gpu 3 at"]);
        assert!(!log.contains("cudaHostRegister"), "{log}");

        for (value, keeps_the_capability) in [("1", true), ("0", false), ("'1'", false)] {
            assert_says(&seen(&start(&[], CXI, &[(HOST_REGISTER, value)])), &["GPUDirect"]);
            let log = take_log();
            assert!(!log.contains("cudaHostRegister"), "{value}: {log}");
            assert_eq!(log.contains("receives FI_HMEM"), keeps_the_capability, "{value}: {log}");
        }
    });
}

#[test]
fn a_card_is_enough_for_the_defaults() {
    with_stand_ins(&[ONLY_WEFT, PLUGIN], || {
        let log = start(&["unshare", "-Urm", "sh", "-ec", &with_card("cxi/cxi0")], CXI, &[]);
        assert_eq!(seen(&log), "GPUDirect NCCL_PROTO=Simple", "{log}");
    });
}

#[test]
fn a_native_card_with_no_provider_is_a_warning() {
    with_stand_ins(&[ONLY_WEFT, PLUGIN, ("NCCL_IB_DISABLE", "1")], || {
        for card in ["infiniband/rdmap16s27", "cxi/cxi0"] {
            let log = start(&["unshare", "-Urm", "sh", "-ec", &with_card(card)], "", &[]);
            assert_eq!(seen(&log), "", "{log}");
            let [warning] = lines_with(&log, "WARN")[..] else { panic!("{log}") };
            assert_says(
                warning,
                &["card but uses tcp", "unasked only for efa", "WEFT_LIBFABRIC_PREFIX"],
            );
        }
    });
}

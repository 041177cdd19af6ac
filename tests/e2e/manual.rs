//! The tutorial, and the commands that the manual gives for a bad day, run as they are printed.

use crate::support::{
    Scratch,
    cluster::Cluster,
    manual::{blocks, commands, shell},
    openssl,
    process::run,
    project,
    space::app,
    until,
};

/// `…` stands for any text, and the width of a gap doesn't matter.
fn shows(output: &str, expected: &str) -> bool {
    let squeeze = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    output.lines().map(squeeze).any(|line| {
        let mut parts = expected.split('…').map(squeeze);
        parts.try_fold(line.as_str(), |rest, part| Some(rest.split_once(&part)?.1)).is_some()
    })
}

#[test]
fn the_tutorial_works_and_prints_what_it_shows() {
    let (cluster, mut output) = (Cluster::empty(), String::new());
    let images = [
        ("GATEHOUSE_IMAGE", "localhost/gatehouse"),
        ("GATEHOUSE_TAG", "dev"),
        ("TOOLS_IMAGE", "localhost/busybox:test"),
    ];
    for (language, block) in blocks(include_str!("../../docs/tutorial.md"), "Install Gatehouse") {
        if language == "sh" {
            let result = run(shell(&cluster, &block).envs(images).current_dir(project("")));
            output = result.unwrap_or_else(|error| panic!("{block}\n{error}"));
        } else {
            block.lines().for_each(|line| assert!(shows(&output, line), "`{line}` is not in:\n{output}"));
        }
    }
    let left =
        cluster.kubectl(&["get", "namespaces,clusterroles,validatingadmissionpolicies", "-oname"]).unwrap();
    assert!(!left.contains("gatehouse") && !left.contains("tutorial"), "{left}");
}

#[test]
fn a_stolen_ca_is_replaced_and_a_backup_is_restored() {
    let (cluster, dir) = (Cluster::alone(""), Scratch::new());
    let type_in = |commands: &str| drop(run(shell(&cluster, commands).current_dir(dir.path(""))).unwrap());
    let space = cluster.space("manual");
    let issues_under = |roots: &str, pod: &str| {
        until("the trust bundle", || cluster.bundle("manual") == roots);
        space.run(&app(pod, "web.manual.svc"));
        openssl::verify(&space.first_chain(pod), roots).unwrap();
    };
    let page = include_str!("../../docs/tasks/backup.md");
    let [back_up, restore] = ["Backup and restore", "Restoring"].map(|heading| commands(page, heading));
    let first = cluster.bundle("manual");
    type_in(&back_up);

    type_in(&commands(include_str!("../../docs/reference/security.md"), "Replacing a stolen CA"));
    until("the stolen root to go", || !cluster.bundle("manual").contains(&first));
    cluster.await_rollout();
    issues_under(&cluster.bundle("manual"), "replaced");

    type_in(&restore);
    issues_under(&first, "restored");
}

//! The `gatehouse` binary.

fn main() -> std::process::ExitCode {
    gatehouse::run()
}

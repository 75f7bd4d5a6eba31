# Starts a Slurm of one node in the current folder. Source it as root of a new network, process and
# host-name namespace: nothing here asks for credentials, so nothing outside may reach it.
ip link set lo up
# Slurm asks only for addresses of a kind that the host has beside loopback's.
ip address add 192.0.2.1/32 dev lo
hostname localhost
mkdir state spool
export SLURM_CONF=$PWD/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
AuthInfo=cred_expire=5
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmUser=root
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SelectType=select/cons_tres
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=localhost Default=YES State=UP
END
/usr/sbin/slurmctld -D >slurmctld.log 2>&1 &
/usr/sbin/slurmd -D -N localhost >slurmd.log 2>&1 &
until sinfo --noheader --format=%t 2>/dev/null | grep -qx idle; do sleep 0.2; done

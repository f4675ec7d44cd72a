"""The launcher (`kvbaton serve`), which starts and supervises a whole mesh, and the executors of ranks.

Start at serve.py.

    desired_state.py, partition.py    turn the requested pool sizes and model into a spec for each group
    reconcile.py, pool_manager.py     decide which group to start or drain next, and do it
    pinned_model.py                   keeps the model's files as they were, for groups that start later
    routers.py                        what a rollout asks the routers
    core_rights.py                    tells the running groups which cores they own or may borrow
    launcher_service.py               the gRPC service behind `kvbaton scale` and `kvbaton update`
    autoscaler.py                     `--autoscale`
    supervisor.py                     restarts processes, using service_process.py and child_process.py
    services.py, service_forks.py     each service's main function, and how its process is forked
    executors.py, ray_cluster.py      start a group's ranks, as local processes or as Ray actors
    private_redis.py, private_ray.py  the Redis servers and the Ray cluster that a mesh starts for itself
    private_folder.py, data_folder.py the folders for its temporary files, and for stored responses
    doctor.py                         the checks of `kvbaton doctor`
"""

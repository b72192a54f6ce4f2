# Rayflow on AWS, for Ray's cluster launcher. Run these from the repository's root. See docs/clusters.md.
#
#   aws cloudformation deploy --stack-name rayflow --template-file deploy/aws-roles.yaml \
#       --capabilities CAPABILITY_NAMED_IAM --parameter-overrides Bucket=YOUR-BUCKET
#   pip wheel --no-deps --wheel-dir deploy/site .     # put your own requirements.txt there too
#   ray up deploy/ray-cluster.yaml
#   ray rsync-up deploy/ray-cluster.yaml rayflow.toml '~/.rayflow/'    # to the head alone, since it has passwords
#   ray up deploy/ray-cluster.yaml --restart-only
cluster_name: rayflow
max_workers: 20
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  # A node that was stopped and started again would have the packages of its day.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

# Every node gets the same token, and refuses whoever lacks it.
auth_mode: token

available_node_types:
  head:
    # With no CPUs to offer, it is given no tasks.
    resources: {CPU: 0}
    node_config:
      <<: &machine
        # Ubuntu 24.04, with Python 3.12 and NVIDIA's driver and Container Toolkit.
        ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
        BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}]
      InstanceType: m7i.xlarge
      IamInstanceProfile: {Name: rayflow-head}
  cpu:
    min_workers: 1
    max_workers: 12
    resources: {CPU: 16}
    node_config:
      <<: *machine
      InstanceType: m7i.4xlarge
      IamInstanceProfile: {Name: rayflow-worker}
  spot-gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1, "accelerator_type:L4": 1}
    node_config:
      <<: *machine
      InstanceType: g6.2xlarge
      IamInstanceProfile: {Name: rayflow-worker}
      InstanceMarketOptions: {MarketType: spot}
head_node_type: head

file_mounts:
  ~/site: ./deploy/site
  ~/dags: ./dags

# The head chooses every version, and a worker that starts months later gets the same. Ray refuses any other Ray.
cluster_synced_files: [~/rayflow-versions.txt]

initialization_commands:
  # A new machine updates itself first, and holds apt's locks meanwhile. Podman runs the tasks that name an image.
  - for try in $(seq 30); do sudo apt-get update -qq && sudo apt-get install -y -qq python3-venv podman uidmap && exit; sleep 10; done; exit 1
  - if nvidia-smi; then sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml; fi
  # Or the login's end would take the containers and shared memory of the tasks with it.
  - sudo loginctl enable-linger ubuntu

setup_commands:
  - python3 -m venv ~/rayflow && mkdir -p ~/.rayflow
  - grep -q rayflow/bin ~/.bashrc || echo 'export PATH=~/rayflow/bin:$PATH' >> ~/.bashrc

head_setup_commands:
  - ~/rayflow/bin/pip install --quiet "$(ls -t ~/site/rayflow-*.whl | head -1)[s3]" $(find ~/site -name requirements.txt -printf '-r %p')
  # For the autoscaler. The newest would want a botocore that s3fs cannot use.
  - ~/rayflow/bin/pip install --quiet boto3==$(~/rayflow/bin/python -c 'import botocore; print(botocore.__version__)')
  - ~/rayflow/bin/pip freeze > ~/rayflow-versions.txt
  # So that `ray exec deploy/ray-cluster.yaml 'rayflow doctor'` has the scheduler's settings.
  - touch ~/rayflow.sh; grep -q rayflow.sh ~/.bashrc || echo '. ~/rayflow.sh' >> ~/.bashrc

worker_setup_commands:
  - ~/rayflow/bin/pip install --quiet --no-deps -r ~/rayflow-versions.txt $(find ~/site -name requirements.txt -printf '-r %p')

head_start_ray_commands:
  - /sbin/start-stop-daemon --stop --oknodo --retry 60 --pidfile ~/rayflow.pid --name rayflow
  - ray stop
  - ulimit -n $(ulimit -Hn); ray start --head --port=6379 --num-cpus=0 --disable-usage-stats --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
  - >-
    address=$(hostname -I | cut -d' ' -f1);
    echo export RAY_AUTH_MODE=token RAYFLOW__RAY__ADDRESS=$address:6379 RAYFLOW__API__HOST=$address
    RAYFLOW__CORE__DAGS_FOLDER=$HOME/dags RAYFLOW__SPOT__NOTICES=aws > ~/rayflow.sh
  - >-
    . ~/rayflow.sh; ulimit -n $(ulimit -Hn);
    if test -f ${RAYFLOW_HOME:-~/.rayflow}/rayflow.toml; then
    /sbin/start-stop-daemon --start --background --make-pidfile --pidfile ~/rayflow.pid --name rayflow
    --chdir ~ --output ~/rayflow.log --startas $(which rayflow) -- standalone; fi

worker_start_ray_commands:
  - ray stop
  - ulimit -n $(ulimit -Hn); ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats

AWSTemplateFormatVersion: "2010-09-09"
Description: The two instance profiles that ray-cluster.yaml names.

Parameters:
  Bucket:
    Type: String
    Description: The bucket of [core] storage.

Resources:
  UseStorage:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetBucketLocation, s3:ListBucketMultipartUploads]
            Resource:
              Fn::Sub: arn:${AWS::Partition}:s3:::${Bucket}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload, s3:ListMultipartUploadParts]
            Resource:
              Fn::Sub: arn:${AWS::Partition}:s3:::${Bucket}/*

  # Tasks run with this role, so add to it what they need.
  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [Ref: UseStorage]

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [Ref: UseStorage]
      Policies:
        - PolicyName: autoscale
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [ec2:Describe*, ec2:RunInstances, ec2:CreateTags, ec2:TerminateInstances]
                Resource: "*"
              - Effect: Allow
                Action: iam:PassRole
                Resource:
                  Fn::GetAtt: [WorkerRole, Arn]
              # An account's first spot instance makes this role.
              - Effect: Allow
                Action: iam:CreateServiceLinkedRole
                Resource: "*"
                Condition: {StringEquals: {iam:AWSServiceName: spot.amazonaws.com}}
              # For the name of the machines' image.
              - Effect: Allow
                Action: ssm:GetParameters
                Resource:
                  Fn::Sub: arn:${AWS::Partition}:ssm:*::parameter/aws/service/*

  Worker:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: rayflow-worker
      Roles: [Ref: WorkerRole]

  Head:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: rayflow-head
      Roles: [Ref: HeadRole]
